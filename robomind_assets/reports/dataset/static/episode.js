// One episode: its cameras, a timeline of findings and steps, and its plots.
"use strict";

const viewer = (() => {
  const article = byId("episode");
  let shown = null;
  let player = null;
  let findingFrames = [];
  let listAddress = "#episodes";

  const frameRange = ({ start_frame: start, end_frame: end }) =>
    start === end ? `frame ${start}` : `frames ${start}–${end}`;
  const isWhole = (mark, episode) => mark.end_frame - mark.start_frame + 1 === episode.frames;
  const shellWord = (text) => (/^[\w./:-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);

  const backLink = () => element("a", { className: "back", href: listAddress }, "← All episodes");

  function ownColumns({ columns }) {
    const text = (value) => (typeof value === "number" && !Number.isInteger(value) ? rounded(value) : value);
    const values = Object.entries(columns ?? {}).map(([name, value]) => `${name}: ${text(value)}`);
    return values.length && box("own quiet", values.join(" · "));
  }

  function heading(episode, notes) {
    const time = episode.fps && ` · ${seconds(episode.frames, episode.fps)} at ${rounded(episode.fps)} fps`;
    const assumed = episode.fpsAssumed && " (assumed)";
    const remarks = [
      episode.excluded && `Excluded by the rule ${episode.excluded}. ${ticks.wayBack(episode)}`,
      !episode.success && `A failed attempt${notes.failure ? `: ${notes.failure}` : "."}`,
      lacksCamera(episode) && "Not used by default: it lacks one of the usual cameras.",
      isTrimmed(episode) && `Trimmed to frames ${episode.kept[0]}–${episode.kept[1] - 1}.`,
    ];
    return box(
      "heading",
      backLink(),
      element("h2", {}, episode.instruction || span("quiet", "No instruction")),
      element("label", { className: "tick" }, ticks.checkbox(episode), "Exclude"),
      box("quiet", facts(episode), time, assumed),
      box("key quiet", episode.key),
      ownColumns(episode),
      notes.wordings?.length && box("quiet", `Also worded as: ${notes.wordings.join(" · ")}`),
      notes.description && element("details", {}, element("summary", {}, "Task description"), notes.description),
      remarks.some(Boolean) && box("remark", remarks.filter(Boolean).join(" ")),
    );
  }

  function lane(episode, mark, className, title, text) {
    const onclick = () => player.seekFrom(Math.min(mark.start_frame, mark.end_frame));
    const label = element("button", { onclick, title: text }, title);
    const bar = spanning(box(`mark ${className}`), mark.start_frame, mark.end_frame, episode.frames);
    const caption = span("caption", text && `${text} `, !isWhole(mark, episode) && span("quiet", frameRange(mark)));
    const made = box("lane", label, box("", box("strip", bar, box("cursor")), caption));
    return { made, show: (frame) => made.classList.toggle("now", covers(mark, frame)) };
  }

  function scrubber(episode, { stops }, findings) {
    const marks = findings.filter((mark) => !isWhole(mark, episode)).map((mark) => band(mark, episode.frames));
    const sparse = stops.length < episode.frames && stops.length < 60;
    const pictured = sparse ? stops.map((frame) => spanning(box("stop"), frame, frame, episode.frames)) : [];
    const track = box("strip", ...marks, ...trimmedAway(episode), ...pictured, box("cursor"), player.slider);
    return box("lane scrubber", box("controls", player.button, player.clock), track);
  }

  function fullRateHint(episode, { stops }) {
    const folder = decodeURIComponent(location.pathname)
      .replace(/\/[^/]*$/, "")
      .replace(/^\/(?=\w:)/, "");
    const where = ["--warehouse", report.warehouse, "--release", report.release];
    const out =
      location.protocol === "file:" && folder !== `${report.warehouse}/reports/${report.dataset}`
        ? ["--out", folder]
        : [];
    const command = ["robomind", "report", report.dataset, ...where, ...out, "--episode", `${episode.index}`]
      .map(shellWord)
      .join(" ");
    const button = copyButton(element("button", { title: command }, "Copy the command for every frame"), () => command);
    return box("hint quiet", `${stops.length} of ${thousands(episode.frames)} frames are on this page.`, button);
  }

  function show(episode, recording, notes) {
    const findings = notes.findings.map((finding) =>
      lane(episode, finding, gravity(finding.severity), words(finding.kind), finding.message),
    );
    const steps = notes.steps.map((step, place) => lane(episode, step, "step", `step ${place + 1}`, step.description));
    const figures = plots(episode, recording.features, notes.findings);
    const section = (title, note, ...children) => element("section", {}, element("h3", {}, title, note), ...children);
    player = new Player(episode, recording, notes.findings, (stop, frame) => {
      article.style.setProperty("--now", `${(100 * (frame + 0.5)) / episode.frames}%`);
      for (const row of [...findings, ...steps]) row.show(frame);
      for (const plot of figures) plot.show(stop);
    });
    const legend = span(
      "legend",
      element("i", { className: "state" }),
      "state ",
      element("i", { className: "action" }),
      "action",
    );
    article.replaceChildren(
      box(
        "",
        heading(episode, notes),
        box(
          "player",
          box("cameras", ...player.views.map((view) => view.figure)),
          scrubber(episode, recording, notes.findings),
        ),
        recording.stops.length < episode.frames && fullRateHint(episode, recording),
        ...recording.cameras.map((camera) => camera.reason && box("remark", camera.reason)),
        findings.length && section("Findings", "", ...findings.map((row) => row.made)),
        steps.length && section("Steps", span("quiet", "by RoboMIND's annotators"), ...steps.map((row) => row.made)),
        figures.length && section("Signals", legend, box("plots", ...figures.map((plot) => plot.figure))),
      ),
    );
    article.scrollTop = 0;
    findingFrames = [...new Set(notes.findings.map((finding) => finding.start_frame))].filter((frame) =>
      recording.stops.includes(frame),
    );
    player.seek(findingFrames[0] ?? episode.kept[0]);
    findingFrames.sort((a, b) => a - b);
  }

  function missing(name) {
    open(undefined);
    shown = null;
    const remark = `${report.dataset} ${report.release} has no episode ${name}. Choose one from the list.`;
    article.replaceChildren(box("heading", backLink(), box("remark", remark)));
  }

  async function open(episode, address = "#episodes") {
    player?.pause();
    listAddress = address;
    if (episode === shown) return;
    [shown, player] = [episode, null];
    if (!episode) return article.replaceChildren();
    try {
      const [recording, notes] = await Promise.all([
        load(recordingOf(episode, "data.js")),
        load(`notes/${episode.note}`),
      ]);
      if (episode === shown) show(episode, recording, notes[episode.index]);
    } catch (error) {
      const remedy = "Reload the page, or run `robomind report` again. A report is its whole folder.";
      if (episode === shown)
        article.replaceChildren(box("", heading(episode, {}), box("remark", `${error.message} ${remedy}`)));
    }
  }

  // Every strip scrubs: the timeline, a finding's lane, a plot.
  article.onpointerdown = (event) => {
    const strip = event.target.closest(".strip");
    if (!strip || !player || event.button) return;
    const { left, width } = strip.getBoundingClientRect();
    strip.onpointermove = ({ clientX }) => player?.seek(((clientX - left) / width) * shown.frames - 0.5);
    strip.onlostpointercapture = () => (strip.onpointermove = null);
    strip.setPointerCapture(event.pointerId);
    strip.onpointermove(event);
  };

  function nextFinding() {
    if (player && findingFrames.length)
      player.seek(findingFrames.find((frame) => frame > player.frame) ?? findingFrames[0]);
  }

  return { open, missing, nextFinding, player: () => player };
})();
