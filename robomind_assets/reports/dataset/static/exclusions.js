// The ticked episodes, and the lines of robomind.toml that exclude them.
"use strict";

const ticks = (() => {
  const store = `robomind ticks ${report.warehouse} ${report.dataset}`;
  const excluded = new Set(report.excludes);
  const tickable = new Set(report.episodes.map((episode) => episode.key).filter((key) => !excluded.has(key)));
  const ticked = new Set();
  const button = byId("show-exclusions");

  // A browser may refuse storage; ticks then last until the page is closed.
  function stored(action) {
    try {
      return action(localStorage);
    } catch {
      return null;
    }
  }

  function set(keys, on) {
    for (const key of keys) on && tickable.has(key) ? ticked.add(key) : ticked.delete(key);
    stored((storage) => storage.setItem(store, JSON.stringify([...ticked])));
    button.disabled = !ticked.size;
    button.textContent = ticked.size ? `Exclude ${thousands(ticked.size)} ticked` : "Exclude ticked";
    for (const input of document.querySelectorAll("input[data-key]")) input.checked = has(input.dataset.key);
    document.dispatchEvent(new Event("ticked"));
  }

  const has = (key) => ticked.has(key) || excluded.has(key);

  function checkbox({ key, index }) {
    const made = element("input", { type: "checkbox", checked: has(key), disabled: excluded.has(key) });
    made.ariaLabel = `Tick episode ${index}`;
    made.dataset.key = key;
    made.onchange = () => set([key], made.checked);
    return made;
  }

  // JSON's strings are TOML's, but that TOML forbids a bare DEL, and that editors break lines at a few more.
  const escape = (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;
  const quoted = (text) => JSON.stringify(text).replace(/[\x7f-\xa0\u2028\u2029\ufeff]/g, escape);

  function lines() {
    const name = /^[\w-]+$/.test(report.dataset) ? report.dataset : quoted(report.dataset);
    const added = report.episodes.filter((episode) => ticked.has(episode.key)).sort((a, b) => a.index - b.index);
    const why = (episode) => (episode.kinds.length ? `  # ${episode.kinds.join(", ")}` : "");
    return [
      `[datasets.${name}.curation]`,
      "exclude = [",
      ...report.excludes.map((pattern) => `    ${quoted(pattern)},`),
      ...added.map((episode) => `    ${quoted(episode.key)},${why(episode)}`),
      "]\n",
    ].join("\n");
  }

  button.onclick = () => {
    byId("exclusion-lines").value = lines();
    byId("exclusions").showModal();
  };
  byId("untick-all").onclick = () => set([...ticked], false);
  copyButton(byId("copy-exclusions"), lines);
  set(stored((storage) => JSON.parse(storage.getItem(store))) ?? [], true);
  return { has, set, checkbox };
})();
