// The episode list. Only the rows in sight exist, so its length costs nothing.
"use strict";

const list = (() => {
  const ROW_HEIGHT = 78;
  const SPARE_ROWS = 4;
  const [form, port, rows] = ["filters", "list", "rows"].map(byId);

  const orders = {
    worst: () => 0, // As they come.
    index: (a, b) => a.index - b.index,
    newest: (a, b) => b.index - a.index,
    longest: (a, b) => b.frames - a.frames,
    shortest: (a, b) => a.frames - b.frames,
    task: (a, b) => (a.task > b.task) - (a.task < b.task),
  };
  const findings = { "": () => true, some: (episode) => episode.kinds.length, none: (episode) => !episode.kinds.length };
  const statuses = {
    "": () => true,
    used: (episode) => episode.used,
    failed: (episode) => !episode.success,
    excluded: (episode) => episode.excluded,
    "not excluded": (episode) => !episode.excluded,
    trimmed: isTrimmed,
    ticked: (episode) => ticks.has(episode.key),
  };
  for (const [way, keys] of Object.entries(report.changes)) {
    const changed = new Set(keys);
    statuses[`newly ${way}`] = (episode) => changed.has(episode.key);
  }

  const chosen = () => Object.fromEntries(new FormData(form));
  const defaults = chosen();
  let listed = [];
  let tickedTogether = [];
  let current = null;
  const drawn = new Map();

  function matches(episode, term) {
    if (/^#\d+$/.test(term)) return episode.index === Number(term.slice(1));
    const { key, task, instruction, kinds, columns } = episode;
    const own = Object.entries(columns ?? {}).map(([name, value]) => `${name}=${value}`);
    episode.text ??= [key, task, instruction, ...kinds, ...own].join(" ").toLowerCase();
    return episode.text.includes(term);
  }

  function refresh() {
    const { text, finding, task, split, status, order } = chosen();
    const terms = text.toLowerCase().split(/\s+/).filter(Boolean);
    listed = report.episodes
      .filter(findings[finding] ?? ((episode) => episode.kinds.includes(finding)))
      .filter(statuses[status])
      .filter((episode) => (!task || `=${episode.task}` === task) && (!split || episode.split === split))
      .filter((episode) => terms.every((term) => matches(episode, term)))
      .sort(orders[order]);
    byId("listed").value = `${thousands(listed.length)} of ${thousands(report.episodes.length)} episodes`;
    byId("no-match").hidden = listed.length > 0;
    rows.style.height = `${listed.length * ROW_HEIGHT}px`;
    rows.replaceChildren();
    drawn.clear();
    tickedTogether = [];
    port.scrollTop = 0;
    draw();
    showAllTicked();
  }

  function row(episode, place) {
    const link = element(
      "a",
      { href: `#episode=${episode.index}` },
      thumbnail(episode),
      box(
        "about",
        box("title", episode.instruction || episode.task || episode.key),
        box("quiet", facts(episode)),
        chips(episode),
      ),
    );
    link.dataset.index = episode.index;
    const made = box(episode.used ? "row" : "row unused", element("label", {}, ticks.checkbox(episode)), link);
    made.style.cssText = `top: ${place * ROW_HEIGHT}px; height: ${ROW_HEIGHT}px`;
    return Object.assign(made, { role: "listitem", ariaPosInSet: place + 1, ariaSetSize: listed.length });
  }

  // Rows that stay in sight are left alone, and so keep the focus. The others go in order, for the Tab key.
  function draw() {
    const first = Math.max(0, Math.floor(port.scrollTop / ROW_HEIGHT) - SPARE_ROWS);
    const end = Math.min(listed.length, first + Math.ceil(port.clientHeight / ROW_HEIGHT) + 2 * SPARE_ROWS);
    for (const [place, made] of drawn) {
      if (place < first || place >= end) (drawn.delete(place), made.remove());
    }
    for (let place = end - 1; place >= first; place--) {
      if (!drawn.has(place))
        drawn.set(place, rows.insertBefore(row(listed[place], place), drawn.get(place + 1) ?? null));
      drawn.get(place).ariaCurrent = listed[place] === current;
    }
  }

  function select(episode) {
    current = episode;
    const top = listed.indexOf(episode) * ROW_HEIGHT;
    if (top >= 0) port.scrollTop = Math.min(top, Math.max(port.scrollTop, top + ROW_HEIGHT - port.clientHeight));
    draw();
  }

  // The filters that are not at their default, as pairs of a name and a value.
  const filters = () => Object.entries(chosen()).filter(([name, value]) => value !== defaults[name]);

  // A value that this release does not offer falls back to the default.
  function filter(values) {
    const before = JSON.stringify(chosen());
    for (const [name, usual] of Object.entries(defaults)) {
      const field = form.elements[name];
      const wanted = values.get(name) ?? usual;
      if (field.value !== wanted) field.value = wanted;
      if (field.selectedIndex < 0) field.value = usual;
    }
    if (JSON.stringify(chosen()) !== before) refresh();
  }

  // A second click takes back what the first added, and leaves the ticks that were there before.
  function tickAll(on) {
    const keys = listed.filter((episode) => !episode.excluded).map((episode) => episode.key);
    const changed = on ? keys.filter((key) => !ticks.has(key)) : tickedTogether.length ? tickedTogether : keys;
    tickedTogether = on ? changed : [];
    ticks.set(changed, on);
  }

  function showAllTicked() {
    byId("tick-all").checked = listed.length > 0 && listed.every((episode) => ticks.has(episode.key));
  }

  form.oninput = ({ target }) => {
    if (!target.name) return tickAll(target.checked);
    refresh();
    document.dispatchEvent(new Event("filtered"));
  };
  form.onsubmit = (event) => event.preventDefault();
  port.onscroll = draw;
  new ResizeObserver(draw).observe(port);
  document.addEventListener("ticked", showAllTicked);
  refresh();
  return {
    select,
    filter,
    filters,
    includes: (episode) => listed.includes(episode),
    first: () => listed[0],
    current: () => current,
    neighbour: (step) => listed[Math.max(0, Math.min(listed.length - 1, listed.indexOf(current) + step))],
  };
})();
