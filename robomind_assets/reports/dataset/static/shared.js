// The report's data, and what every part of the page uses. Text only ever enters the page as text nodes.
"use strict";

const byId = (id) => document.getElementById(id);
const report = JSON.parse(byId("report").textContent);

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

const box = (className, ...children) => element("div", { className }, ...children);
const span = (className, ...children) => element("span", { className }, ...children);
const thousands = (number) => number.toLocaleString("en");
const words = (kind) => kind.replaceAll("_", " ");
const rounded = (number, digits = 4) => String(Number(number.toPrecision(digits)));
const seconds = (frames, fps) => (fps ? `${(frames / fps).toFixed(1)} s` : "");
const gravity = (severity) => (severity >= 0.6 ? "grave" : "mild");
const isTrimmed = (episode) => episode.kept[1] - episode.kept[0] < episode.frames;
// Published steps may have their ends the wrong way round.
const covers = ({ start_frame: start, end_frame: end }, frame) => (frame - start) * (frame - end) <= 0;
const lacksCamera = (episode) => episode.success && !episode.excluded && !episode.used;
const facts = (episode) =>
  [`#${episode.index}`, episode.split, `${thousands(episode.frames)} frames`]
    .concat(episode.task && episode.task !== episode.instruction ? [episode.task] : [])
    .join(" · ");
const recordingOf = (episode, file) => `episodes/${episode.recording}/${file}`;

function thumbnail(episode) {
  return episode.pictured
    ? element("img", { className: "thumbnail", src: recordingOf(episode, "thumbnail.jpg"), alt: "" })
    : box("thumbnail", "no camera");
}

function chips(episode) {
  return box(
    "chips",
    episode.excluded && span("chip", "excluded"),
    ...episode.kinds.map((kind, place) => span(`chip ${place ? "mild" : gravity(episode.severity)}`, words(kind))),
    !episode.success && span("chip", "failed"),
    lacksCamera(episode) && span("chip", "lacks a camera"),
    isTrimmed(episode) && span("chip", "trimmed"),
  );
}

// A page at file:// cannot fetch. Each data file is a script that calls `deliver`.
function load(src) {
  return new Promise((resolve, reject) => {
    const onerror = () => reject(new Error(`${src} is missing.`));
    document.head.append(element("script", { src, onerror, receive: resolve }));
  });
}

function deliver(data) {
  document.currentScript.receive(data);
  document.currentScript.remove();
}

function copyButton(button, text) {
  const label = button.textContent;
  button.onclick = async () => {
    await navigator.clipboard.writeText(text());
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = label), 1500);
  };
  return button;
}
