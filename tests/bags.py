"""Bags for tests, written by `rosbags` and `mcap`."""

import numpy as np
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_typestore

from tests.inputs import jpeg, picture

KINDS = ("bag", "bag-lz4", "bag-bz2", "db3", "mcap", "mcap-zstd", "mcap-lz4")
START = 1_700_000_000 * 10**9
FRONT, WRIST = "/front/color/image_raw/compressed", "/wrist/image_raw"


class Messages:
    """A bag's messages in the order of receipt. Times are nanoseconds after `START`; a stamp of None is zero."""

    def __init__(self, kind):
        self.kind, self.is_ros1, self.rows = kind, kind.startswith("bag"), []
        self.store = get_typestore(Stores.ROS1_NOETIC if self.is_ros1 else Stores.ROS2_HUMBLE)

    def make(self, type, **fields):
        return self.store.types[type.replace("/", "/msg/")](**fields)

    def header(self, stamp):
        seconds, nanoseconds = divmod(0 if stamp is None else START + int(stamp), 10**9)
        time = self.make("builtin_interfaces/Time", sec=seconds, nanosec=nanoseconds)
        return self.make(
            "std_msgs/Header", stamp=time, frame_id="", **({"seq": len(self.rows)} if self.is_ros1 else {})
        )

    def add(self, topic, received, type, **fields):
        self.rows.append((START + int(received), topic, self.make(type, **fields)))

    def joints(self, topic, received, stamp, positions):
        values, name = np.array(list(positions.values()), float), list(positions)
        fields = {"name": name, "position": values, "velocity": -values, "effort": np.empty(0)}
        self.add(topic, received, "sensor_msgs/JointState", header=self.header(stamp), **fields)

    def compressed(self, topic, received, stamp, data, format="jpeg"):
        fields = {"format": format, "data": np.frombuffer(data, np.uint8)}
        self.add(topic, received, "sensor_msgs/CompressedImage", header=self.header(stamp), **fields)

    def image(self, topic, received, stamp, pixels, encoding):
        """Each row is padded."""
        rows = np.pad(np.ascontiguousarray(pixels).reshape(len(pixels), -1).view(np.uint8), ((0, 0), (0, 6)))
        fields = {"height": len(rows), "width": pixels.shape[1], "step": rows.shape[1], "data": rows.ravel()}
        fields |= {"encoding": encoding, "is_bigendian": int(pixels.dtype.byteorder == ">")}
        self.add(topic, received, "sensor_msgs/Image", header=self.header(stamp), **fields)

    def write(self, stem):
        """The path of the file or, for ROS 2's own kinds, of the folder."""
        stem.parent.mkdir(parents=True, exist_ok=True)
        container, _, compression = self.kind.partition("-")
        serialize = self.store.serialize_ros1 if self.is_ros1 else self.store.serialize_cdr
        rows = sorted(self.rows, key=lambda row: row[0])
        rows = [(time, topic, m.__msgtype__, bytes(serialize(m, m.__msgtype__))) for time, topic, m in rows]
        types = {topic: type for _, topic, type, _ in rows}
        if container == "mcap" and compression:
            return self._write_mcap(stem.with_suffix(".mcap"), compression, types, rows)
        if self.is_ros1:
            writer = rosbag1.Writer(stem := stem.with_suffix(".bag"))
            writer.chunk_threshold = 2**15
            if compression:
                writer.set_compression(writer.CompressionFormat[compression.upper()])
        else:
            plugin = rosbag2.StoragePlugin["MCAP" if container == "mcap" else "SQLITE3"]
            writer = rosbag2.Writer(stem, version=9, storage_plugin=plugin)
        with writer:
            ids = {topic: writer.add_connection(topic, type, typestore=self.store) for topic, type in types.items()}
            for time, topic, _, data in rows:
                writer.write(ids[topic], time, data)
        return stem

    def _write_mcap(self, path, compression, types, rows):
        from mcap.writer import CompressionType, Writer

        with path.open("wb") as file:
            writer, channels = Writer(file, 2**15, CompressionType[compression.upper()]), {}
            writer.start("ros2")
            for topic, type in types.items():
                definition = self.store.generate_msgdef(type, ros_version=2)[0].encode()
                channels[topic] = writer.register_channel(
                    topic, "cdr", writer.register_schema(type, "ros2msg", definition)
                )
            for time, topic, _, data in rows:
                writer.add_message(channels[topic], time, data, time)
            writer.finish()
        return path


def ordinary(kind, seed=0, frames=20, lost=()):
    """Cameras at 10 Hz, joints at 100 Hz and commands at 50 Hz. The elbow holds the code of the frame nearest in time.

    The joint states are missing for the frames that are `lost`.
    """
    bag = Messages(kind)
    for frame in range(frames):
        time, code = frame * 10**8, 256 * seed + frame
        bag.compressed(FRONT, time + 3 * 10**7, time, jpeg(picture(code)))
        bag.image(WRIST, time + 2 * 10**7, time + 10**6, picture(code)[..., ::-1], "bgr8")
        for at in range(time - 4 * 10**7, time + 6 * 10**7, 10**7):
            arm = {"wrist": np.sin(at / 1e9 + seed), "elbow": code}
            if frame not in lost:
                bag.joints("/joint_states", at + 10**5, at, arm if at % (2 * 10**7) else dict(reversed(arm.items())))
            if not at % (2 * 10**7):
                bag.joints("/arm/command", at + 10**5, at, arm | {"wrist": arm["wrist"] + 0.01})
    bag.add("/instruction", 0, "std_msgs/String", data="Lift the cup.")
    bag.add("/battery", 0, "std_msgs/Float32", data=0.5)
    return bag
