// A small plot for each component, with the state and the action that belong together on one scale.
"use strict";

// Sizes something on a strip that spans the episode. Frame n lies from n to n + 1.
function spanning(made, first, last, frames) {
  const [start, end] = [Math.min(first, last), Math.max(first, last) + 1].map((frame) =>
    Math.max(0, Math.min(frames, frame)),
  );
  made.style.left = `${(100 * start) / frames}%`;
  made.style.width = `${(100 * (end - start)) / frames}%`;
  return made;
}

function trimmedAway({ kept: [start, stop], frames }) {
  return [
    start > 0 && spanning(box("trimmed"), 0, start - 1, frames),
    stop < frames && spanning(box("trimmed"), stop, frames - 1, frames),
  ];
}

function band(finding, frames) {
  return spanning(box(`band ${gravity(finding.severity)}`), finding.start_frame, finding.end_frame, frames);
}

const plots = (() => {
  const axisLabel = (value) =>
    value && Math.abs(value) < 0.01 ? value.toExponential(0) : rounded(value, Math.abs(value) < 1 ? 2 : 3);
  const mentions = ({ message, components }, { name, role }) =>
    components ? components[role]?.includes(name) : ` ${message}`.includes(` ${name} of the ${role}`);

  function columns(packed, width) {
    const values = new Float32Array(Uint8Array.from(atob(packed), (character) => character.charCodeAt(0)).buffer);
    return Array.from({ length: width }, (_, column) =>
      Float32Array.from({ length: values.length / width }, (_, row) => values[row * width + column]),
    );
  }

  function series(feature, role) {
    if (!feature) return [];
    const [outlines, readings] = [feature.outline, feature.readings].map((text) => columns(text, feature.names.length));
    return feature.names.map((name, place) => ({ name, role, outline: outlines[place], readings: readings[place] }));
  }

  // By name where they share names, else by place where they are equally many.
  function pairs(states, actions) {
    const named = states.some((state) => actions.some((action) => action.name === state.name));
    if (!named && states.length === actions.length) return states.map((state, place) => [state, actions[place]]);
    const left = [...actions];
    const paired = states.map((state) => {
      const place = left.findIndex((action) => action.name === state.name);
      return place < 0 ? [state] : [state, ...left.splice(place, 1)];
    });
    return [...paired, ...left.map((action) => [action])];
  }

  function curves(lines, low, high) {
    const svg = document.createElementNS("http://www.w3.org/2000/svg", "svg");
    svg.setAttribute("viewBox", "0 -8 1000 116");
    svg.setAttribute("preserveAspectRatio", "none");
    for (const { role, outline } of [...lines].reverse()) {
      const line = svg.appendChild(document.createElementNS(svg.namespaceURI, "polyline"));
      const height = (value) => (high > low ? (100 * (high - value)) / (high - low) : 50);
      const point = (value, place) =>
        `${((1000 * (place + 0.5)) / outline.length).toFixed(2)},${height(value).toFixed(1)}`;
      line.setAttribute("class", role);
      line.setAttribute("points", Array.from(outline, point).join(" "));
    }
    return svg;
  }

  function plot(lines, episode, findings) {
    const names = [...new Set(lines.map((line) => line.name))];
    const [low, high] = [Math.min, Math.max].map((pick) =>
      pick(...lines.map((line) => line.outline.reduce((a, b) => pick(a, b)))),
    );
    const named = findings.filter((finding) => lines.some((line) => mentions(finding, line)));
    // A stuck signal that has no plot of its own is shaded on them all.
    const general = findings.filter(({ kind, components }) => /^(idle|timestamp|stuck)_/.test(kind) && !components);
    const readings = lines.map((line) => span(`reading ${line.role}`));
    const figure = element(
      "figure",
      { className: named.length ? "plot suspect" : "plot" },
      element("figcaption", {}, span("name", names.join(" / ")), ...readings),
      box(
        "strip",
        ...[...general, ...named].map((finding) => band(finding, episode.frames)),
        curves(lines, low, high),
        ...trimmedAway(episode),
        span("high", axisLabel(high)),
        span("low", axisLabel(low)),
        box("cursor"),
      ),
    );
    const show = (stop) => lines.forEach((line, place) => (readings[place].textContent = rounded(line.readings[stop])));
    return { figure, show, suspect: named.length > 0 };
  }

  return (episode, features, findings) =>
    pairs(series(features["observation.state"], "state"), series(features.action, "action"))
      .map((lines) => plot(lines, episode, findings))
      .sort((a, b) => b.suspect - a.suspect);
})();
