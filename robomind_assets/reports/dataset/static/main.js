// The address says what is shown, so that Back and links work: #overview, #episodes or #episode=INDEX.
"use strict";

(() => {
  const CARDS = 6;
  const narrow = matchMedia("(max-width: 860px)");

  function route() {
    const index = Number(location.hash.match(/^#episode=(\d+)$/)?.[1]);
    const named = report.episodes.find((episode) => episode.index === index);
    const tab = location.hash.startsWith("#episode") ? "episodes" : "overview";
    for (const name of ["overview", "episodes"]) {
      byId(name).hidden = name !== tab;
      byId(`${name}-tab`).ariaCurrent = name === tab;
    }
    byId("episodes").classList.toggle("opened", Boolean(named));
    const episode = tab === "episodes" ? (named ?? list.current() ?? list.neighbour(1)) : undefined;
    if (episode) list.select(episode);
    viewer.open(named || !narrow.matches ? episode : undefined);
  }

  function move(step) {
    const episode = list.neighbour(step);
    if (!episode) return;
    // Space must play the new episode, not press what was last clicked.
    document.activeElement.blur();
    history.replaceState(null, "", `#episode=${episode.index}`);
    route();
  }

  const stepFrames = (count) => (event) => viewer.player()?.step(event.shiftKey ? 10 * count : count);
  const keys = {
    ArrowDown: () => move(1),
    ArrowUp: () => move(-1),
    j: () => move(1),
    k: () => move(-1),
    ArrowRight: stepFrames(1),
    ArrowLeft: stepFrames(-1),
    " ": () => viewer.player()?.toggle(),
    f: viewer.nextFinding,
    x: () => list.current() && ticks.set([list.current().key], !ticks.has(list.current().key)),
    "/": () => byId("filters").elements.text.select(),
  };

  document.onkeydown = (event) => {
    const { key, target } = event;
    if (byId("episodes").hidden || byId("exclusions").open || event.ctrlKey || event.metaKey || event.altKey) return;
    const searching = target.matches("[type=search]");
    const taken =
      searching || target.matches("select") || (key === " " && target.matches("button, summary, [type=checkbox]"));
    const action =
      searching && ["Enter", "ArrowDown"].includes(key) ? () => (list.select(null), move(1)) : !taken && keys[key];
    if (!action) return;
    event.preventDefault();
    action(event);
  };

  byId("overview").onclick = ({ target }) => {
    const link = target.closest("a");
    if (link) list.filter(link.dataset);
  };

  const card = (episode) =>
    element(
      "a",
      { className: "card", href: `#episode=${episode.index}` },
      thumbnail(episode),
      box("title", episode.instruction || episode.task),
      box("quiet", facts(episode)),
      chips(episode),
    );
  byId("worst").append(...report.episodes.slice(0, CARDS).map(card));

  onhashchange = narrow.onchange = route;
  route();
})();
