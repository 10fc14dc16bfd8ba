"""ROS 2 bags in SQLite."""

import sqlite3

from robomind_assets.formats.ros.containers import IN_FILE, SinkFor, Topic, cut_short

MAGIC = b"SQLite format 3\0"


class Db3File:
    def __init__(self, database: sqlite3.Connection, was_closed: bool) -> None:
        self._database, self._was_closed = database, was_closed

    def scan(self, sink_for: SinkFor) -> None:
        run = self._database.execute
        if not self._was_closed:
            run("PRAGMA writable_schema = ON")  # Or SQLite refuses a file that is shorter than its header says.
        try:
            definitions = {}
            if run("SELECT 1 FROM sqlite_master WHERE name = 'message_definitions'").fetchone():
                definitions = dict(run("SELECT topic_type, encoded_message_definition FROM message_definitions"))
            sinks = {
                number: sink_for(Topic(name, type, encoding, definitions.get(type, "")))
                for number, name, type, encoding in run("SELECT id, name, type, serialization_format FROM topics")
            }
            # SQLite takes the length of a blob from its row, so a picture is opened only for its first bytes.
            whole = ",".join(str(number) for number, sink in sinks.items() if sink.wanted_bytes > 2**10)
            for row, number, received, length, data in run(
                f"SELECT id, topic_id, timestamp, length(data), CASE WHEN topic_id IN ({whole}) THEN data END "
                "FROM messages ORDER BY id"
            ):
                sink = sinks[number]
                if data is None and sink.wanted_bytes:
                    with self._database.blobopen("messages", "data", row, readonly=True) as blob:
                        data = blob.read(sink.wanted_bytes)
                        if not self._was_closed:
                            blob.read()  # Fails now, and not when it is stored, if its end was never written.
                sink.add(received, data or b"", IN_FILE, row, length)
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_IOERR_SHORT_READ):
                raise
            if self._was_closed:
                raise cut_short() from error

    def message(self, chunk: int, offset: int, length: int) -> bytes:
        with self._database.blobopen("messages", "data", offset, readonly=True) as blob:
            return blob.read()
