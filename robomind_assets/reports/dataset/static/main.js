// The address says what is shown, so that Back and links work: #overview, #episodes or #episode=INDEX.
// The list's filters follow, as in #episode=17&finding=jump.
"use strict";

(() => {
  const CARDS = 6;
  const narrow = matchMedia("(max-width: 860px)");
  const byIndex = new Map(report.episodes.map((episode) => [`${episode.index}`, episode]));

  function address(episode) {
    const filters = `${new URLSearchParams(list.filters())}`;
    return (episode ? `#episode=${episode.index}` : "#episodes") + (filters && `&${filters}`);
  }

  function route() {
    const asked = new URLSearchParams(location.hash.slice(1));
    const tab = asked.has("episode") || asked.has("episodes") ? "episodes" : "overview";
    for (const name of ["overview", "episodes"]) {
      byId(name).hidden = name !== tab;
      byId(`${name}-tab`).ariaCurrent = name === tab;
    }
    if (tab === "overview") return viewer.open(undefined);
    list.filter(asked);
    const named = byIndex.get(asked.get("episode"));
    if (named && !list.includes(named)) list.filter(new Map());
    if (named || !asked.has("episode")) return show(named);
    byId("episodes").classList.add("opened");
    list.select(undefined);
    viewer.missing(asked.get("episode"));
  }

  // A wide window always shows one of the listed episodes, and the address names it.
  function show(wanted) {
    const episode = list.includes(wanted) ? wanted : narrow.matches ? undefined : list.first();
    byId("episodes").classList.toggle("opened", Boolean(episode));
    history.replaceState(null, "", address(episode));
    byId("episodes-tab").href = address(narrow.matches ? undefined : episode);
    list.select(episode);
    viewer.open(episode, address());
  }

  function move(step) {
    // Space must play the new episode, not press what was last clicked.
    document.activeElement.blur();
    show(list.neighbour(step));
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
    // Space plays after a click on a tick or a lane's label, so Enter is the key that presses those.
    if (key === "Enter" && target.matches("[type=checkbox]")) return (event.preventDefault(), target.click());
    const pressed = key === " " && target.matches("button:not(.lane > button), summary");
    const taken = searching || target.matches("select") || pressed;
    const action =
      searching && ["Enter", "ArrowDown"].includes(key) ? () => (list.select(null), move(1)) : !taken && keys[key];
    if (!action) return;
    event.preventDefault();
    action(event);
  };

  // Firefox presses a checkbox when Space is released.
  document.onkeyup = (event) => {
    if (event.key === " " && event.target.matches("[type=checkbox], .lane > button")) event.preventDefault();
  };

  byId("rows").onclick = (event) => {
    const link = event.target.closest("a");
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    location.hash = address(byIndex.get(link.dataset.index));
  };
  document.addEventListener("filtered", () => show(narrow.matches ? undefined : list.current()));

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
