// The cameras and their scrubber. It stops only at frames that have pictures, so plots and cameras always agree.
"use strict";

class Player {
  static GAPS = { undecodable: "Does not decode", unreachable: "Cannot be read", absent: "No picture recorded" };
  static SHEETS_KEPT = 6;
  static LONGEST_HOLD_MS = 700;

  constructor(episode, recording, findings, onMove) {
    Object.assign(this, { episode, recording, onMove, stops: recording.stops, sheets: new Map(), stop: 0, timer: 0 });
    this.views = recording.cameras.map((camera) => {
      const canvas = element("canvas", {
        width: camera.width,
        height: camera.height,
        role: "img",
        ariaLabel: camera.name,
      });
      const [gap, alarm, caption] = [box("gap"), box("alarm"), element("figcaption", {}, camera.name)];
      const figure = element("figure", { className: "camera" }, canvas, gap, alarm, caption);
      figure.style.setProperty("--aspect", camera.width / camera.height);
      const faults = findings.filter((finding) => finding.stream === camera.key);
      return { camera, canvas, gap, alarm, figure, faults };
    });
    this.button = element("button", { className: "play", ariaLabel: "Play", onclick: () => this.toggle() });
    this.clock = element("output", { className: "clock" });
    this.slider = element("input", { id: "scrubber", type: "range", max: episode.frames - 1, ariaLabel: "Frame" });
    this.slider.oninput = () => this.seek(this.slider.valueAsNumber);
  }

  get frame() {
    return this.stops[this.stop];
  }

  seek(frame) {
    const distance = (stop) => Math.abs(this.stops[stop] - frame);
    this.pause();
    this.show(this.stops.reduce((best, _, stop) => (distance(stop) < distance(best) ? stop : best), 0));
  }

  // The nearest stop may lie before a mark, so its label goes to the first one that does not.
  seekFrom(frame) {
    this.seek(this.stops.find((stop) => stop >= frame) ?? frame);
  }

  step(count) {
    this.pause();
    this.show(Math.max(0, Math.min(this.stops.length - 1, this.stop + count)));
  }

  toggle() {
    if (this.timer) return this.pause();
    if (this.stop === this.stops.length - 1) this.show(0);
    this.button.ariaLabel = "Pause";
    let due = performance.now();
    const wait = () => {
      if (this.stop === this.stops.length - 1) return this.pause();
      const frames = this.stops[this.stop + 1] - this.frame;
      due += Math.min(Player.LONGEST_HOLD_MS, (1000 * frames) / (this.episode.fps || 30));
      this.timer = setTimeout(() => (this.show(this.stop + 1), wait()), due - performance.now());
    };
    wait();
  }

  pause() {
    clearTimeout(this.timer);
    this.timer = 0;
    this.button.ariaLabel = "Play";
  }

  show(stop) {
    this.stop = stop;
    this.slider.value = this.frame;
    this.clock.replaceChildren(`frame ${this.frame} `, span("quiet", seconds(this.frame, this.episode.fps)));
    this.onMove(stop, this.frame);
    if (this.views.length) this.paint(stop);
  }

  sheet(number) {
    const src = recordingOf(this.episode, `${number}.jpg`);
    const sheet =
      this.sheets.get(number) ??
      new Promise((resolve) =>
        element("img", { src, onload: ({ target }) => resolve(target), onerror: () => resolve(null) }),
      );
    this.sheets.delete(number);
    this.sheets.set(number, sheet);
    if (this.sheets.size > Player.SHEETS_KEPT) this.sheets.delete(this.sheets.keys().next().value);
    return sheet;
  }

  async paint(stop) {
    const { rowsPerSheet, rowHeight, margin } = this.recording;
    const number = Math.floor(stop / rowsPerSheet);
    const sheet = await this.sheet(number);
    if (stop !== this.stop) return;
    const top = (stop % rowsPerSheet) * rowHeight;
    for (const { camera, canvas, gap, alarm, figure, faults } of this.views) {
      const { left, width, height } = camera;
      if (sheet)
        canvas.getContext("2d").drawImage(sheet, left + margin, top + margin, width, height, 0, 0, width, height);
      gap.textContent = sheet ? Player.GAPS[camera.gaps[this.frame]] : "Missing from the report's folder";
      alarm.textContent = words(faults.find((finding) => covers(finding, this.frame))?.kind ?? "");
      figure.dataset.frame = this.frame;
    }
    if ((number + 1) * rowsPerSheet < this.stops.length) this.sheet(number + 1);
  }
}
