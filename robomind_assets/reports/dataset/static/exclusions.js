// The ticked episodes, and the lines of robomind.toml that exclude them.
"use strict";

const ticks = (() => {
  // Every tab and every release of the dataset shares one record of what the user chose, by key.
  const store = `robomind choices ${report.warehouse} ${report.dataset}`;
  const byKey = new Map(report.episodes.map((episode) => [episode.key, episode]));
  const named = new Set(report.excludes);
  const button = byId("show-exclusions");
  let choices = new Map();

  // Unticking cannot undo a pattern or a condition.
  const isFixed = (episode) => Boolean(episode.excluded) && !named.has(episode.key);
  const has = (key) => isFixed(byKey.get(key)) || (choices.get(key) ?? named.has(key));
  const added = () => report.episodes.filter((episode) => !episode.excluded && has(episode.key));
  const restored = () => report.episodes.filter((episode) => episode.excluded && !has(episode.key));

  // A browser may refuse storage; ticks then last until the page is closed.
  function stored(action) {
    try {
      return action(localStorage);
    } catch {
      return null;
    }
  }

  function read() {
    choices = stored((storage) => new Map(JSON.parse(storage.getItem(store)))) ?? choices;
  }

  function show() {
    const [more, fewer] = [added().length, restored().length];
    const changes = [more && `Exclude ${thousands(more)} ticked`, fewer && `Restore ${thousands(fewer)}`];
    button.disabled = !more && !fewer;
    button.textContent = changes.filter(Boolean).join(" · ") || "Exclude ticked";
    for (const input of document.querySelectorAll("input[data-key]")) input.checked = has(input.dataset.key);
    document.dispatchEvent(new Event("ticked"));
  }

  // Without `on`, the episodes go back to how this release has them.
  function set(keys, on) {
    read();
    for (const key of keys) {
      if (on === undefined) choices.delete(key);
      else if (!isFixed(byKey.get(key))) choices.set(key, on);
    }
    stored((storage) => storage.setItem(store, JSON.stringify([...choices])));
    show();
  }

  function checkbox(episode) {
    const made = element("input", { type: "checkbox", checked: has(episode.key), disabled: isFixed(episode) });
    made.ariaLabel = `Tick episode ${episode.index}`;
    made.dataset.key = episode.key;
    made.onchange = () => set([episode.key], made.checked);
    return made;
  }

  function wayBack(episode) {
    return isFixed(episode)
      ? `To bring it back, change that rule in ${report.settings.file ?? "robomind.toml"} and build again.`
      : "To bring it back, untick it and press Restore.";
  }

  // JSON's strings are TOML's, but that TOML forbids a bare DEL, and that editors break lines at a few more.
  const escape = (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;
  const quoted = (text) => JSON.stringify(text).replace(/[\x7f-\xa0\u2028\u2029\ufeff]/g, escape);
  const tomlKey = (name) => (/^[\w-]+$/.test(name) ? name : quoted(name));
  const tomlPairs = (table) =>
    Object.entries(table).flatMap(([name, value]) => (value === null ? [] : `${tomlKey(name)} = ${tomlValue(value)}`));

  function tomlValue(value) {
    if (Array.isArray(value)) return `[${value.map(tomlValue).join(", ")}]`;
    return typeof value === "object" ? `{ ${tomlPairs(value).join(", ")} }` : quoted(value);
  }

  function lines() {
    const { curation: { exclude: _, ...rules } = {}, columns = null, checks = null, ...others } = report.settings.stored;
    // A warehouse may be someone else's, so the code that it names is not run unless the user asks for it.
    const code = tomlPairs({ columns, checks }).map((line) => `# ${line}  # Uncomment to keep these. It runs their code.`);
    const settings = [...tomlPairs(others), ...code];
    const table = `datasets.${tomlKey(report.dataset)}`;
    const kept = report.excludes.filter((pattern) => !byKey.has(pattern) || has(pattern));
    const more = added().sort((a, b) => a.index - b.index);
    const why = (episode) => (episode.kinds.length ? `  # ${episode.kinds.join(", ")}` : "");
    return [
      ...(settings.length ? [`[${table}]`, ...settings, ""] : []),
      `[${table}.curation]`,
      ...tomlPairs(rules),
      "exclude = [",
      ...kept.map((pattern) => `    ${quoted(pattern)},`),
      ...more.map((episode) => `    ${quoted(episode.key)},${why(episode)}`),
      "]\n",
    ].join("\n");
  }

  button.onclick = () => {
    byId("exclusion-lines").value = lines();
    byId("exclusions").showModal();
  };
  byId("reset-ticks").onclick = () => set([...added(), ...restored()].map((episode) => episode.key));
  copyButton(byId("copy-exclusions"), lines);
  onstorage = onfocus = () => (read(), show());
  read();
  show();
  return { has, set, checkbox, wayBack };
})();
