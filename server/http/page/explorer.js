
// The schedule explorer: several curves, a cursor that plays along them, and the chosen one as code.

const CURVE_SAMPLES = 2000;
const EXPLORER_KEY = "paramd.explorer.1";
const SAMPLE_LOSSES = [2.3, 1.6, 1.2, 1, 0.9, 0.91, 0.9, 0.92, 0.7, 0.65, 0.66, 0.65, 0.67, 0.6, 0.6, 0.61, 0.6, 0.6, 0.6];

// JSON or Python, which differ only in their words. Lists of numbers stay on one line.
function toCode(value, words, indent = "") {
  if (typeof value !== "object") return typeof value === "boolean" ? words[Number(value)] : JSON.stringify(value);
  const isList = Array.isArray(value);
  const deeper = `${indent}    `;
  const items = Object.entries(value).map(([key, item]) => (isList ? "" : `"${key}": `) + toCode(item, words, deeper));
  const [open, close] = isList ? "[]" : "{}";
  const line = open + items.join(", ") + close;
  if (!line.includes("\n") && indent.length + line.length <= 72) return line;
  return `${open}\n${items.map((item) => deeper + item).join(",\n")}\n${indent}${close}`;
}

class Curve {
  // `settings` is what toJSON gave, or a part of it.
  constructor(explorer, settings) {
    const defaults = { lr: 0.001, metrics: SAMPLE_LOSSES, every: part(1 / 20)(explorer.steps) };
    Object.assign(this, defaults, structuredClone(settings), { xs: [], ys: [], fault: null, warnings: [], atCursor: undefined });
    this.evaluate = coalesced(async () => {
      await this.sample(explorer.steps);
      explorer.draw();
      await this.follow();
    });
    this.follow = coalesced(async () => {
      const step = explorer.cursor;
      this.atCursor = this.fault ? undefined : await this.rateAt(step).catch(() => undefined);
      explorer.drawCursor();
    });
  }

  toJSON() {
    const { colour, lr, schedule, metrics, every } = this;
    return { colour, lr, schedule, metrics, every };
  }

  get name() {
    const inner = this.schedule.scheduler?.type;
    return `${"ABCDEFGH"[this.colour]}: ${this.schedule.type ?? "no schedule"}${inner ? ` + ${inner}` : ""}`;
  }

  // A plateau's rate moves by reports, which the server counts as one step each.
  async rates(range) {
    const { lr, schedule, metrics, every } = this;
    if (schedule.type !== "plateau") return api("v1/preview", { lr, schedule, ...range });
    if (!Number.isInteger(every) || every < 1) {
      throw new ApiError(400, "every: the steps between reports must be a whole number from 1");
    }
    const answer = await api("v1/preview", { lr, schedule, metrics, count: metrics.length + 1 });
    const reports = (i) => Math.min(Math.floor((range.step + i * range.stride) / every), metrics.length);
    return { ...answer, rates: Array.from({ length: range.count }, (_, i) => answer.rates[reports(i)]) };
  }

  // After a fault it keeps its last good samples.
  async sample(steps) {
    const range = sampleSteps(0, steps, CURVE_SAMPLES);
    try {
      const { rates, warnings } = await this.rates(range);
      const overflow = rates.some((rate) => rate == null || rate > 1e12) ? ["The rate passes 1e12, where a push is refused."] : [];
      Object.assign(this, { xs: rates.map((_, i) => i * range.stride), ys: rates, warnings: [...warnings, ...overflow], fault: null });
    } catch (error) {
      Object.assign(this, { fault: error.message, warnings: [] });
    }
  }

  async rateAt(step) {
    const sampled = this.xs.indexOf(step);
    return sampled >= 0 ? this.ys[sampled] : (await this.rates({ step, stride: 1, count: 1 })).rates[0];
  }
}

class Explorer {
  constructor() {
    Object.assign(this, { steps: 1000, cursor: 0, curves: [], playing: null, language: "json" });
    this.chart = new Chart(byId("explorer-chart"), "The schedules' rates by step");
    this.editor = new Editor(byId("editor"), () => this.steps, () => this.edited());
    this.readCode = coalesced(() => this.takeCode());

    byId("log").onchange = () => this.draw();
    byId("steps").oninput = () => this.setSteps(parseNumber(byId("steps").value));
    byId("play").onclick = () => (this.playing ? this.pause() : this.play());
    byId("back").onclick = () => this.seek(this.cursor - 1);
    byId("forward").onclick = () => this.seek(this.cursor + 1);
    byId("scrubber").oninput = () => this.seek(Number(byId("scrubber").value));
    byId("cursor").oninput = () => this.seek(Number(byId("cursor").value));
    byId("cursor").onblur = () => this.moveCursor(this.cursor);
    byId("code").oninput = this.readCode;
    byId("copy").onclick = () => this.copy();
    for (const language of ["json", "python"]) {
      byId(`as-${language}`).onclick = () => {
        this.language = language;
        this.showCode();
      };
    }
  }

  show() {
    if (this.curves.length > 0) return this.curves.forEach((curve) => curve.evaluate());
    const first = { steps: this.steps, curves: [{ colour: 0, schedule: newSchedule("warmup", this.steps) }] };
    this.restore(JSON.parse(memory[EXPLORER_KEY] ?? "null") ?? first);
  }

  // `groups` are pairs of a base rate and a schedule as the server spells it.
  adopt(groups, steps) {
    this.restore({ steps, curves: groups.map(([lr, schedule], colour) => ({ colour, lr, schedule: schedule ?? {} })) });
  }

  restore({ steps, curves }) {
    this.steps = byId("steps").value = steps;
    this.curves = curves.map((settings) => new Curve(this, settings));
    this.choose(this.curves[0]);
    this.setSteps(steps);
  }

  setSteps(steps) {
    const valid = Number.isInteger(steps) && steps >= 1 && steps <= 2 ** 53;
    byId("steps-fault").textContent = valid ? "" : "Steps must be a whole number from 1 to 2^53, such as 5000 or 1e6.";
    byId("steps").setAttribute("aria-invalid", String(!valid));
    if (!valid) return;
    this.steps = byId("scrubber").max = steps;
    this.moveCursor(this.cursor);
    this.editor.show(this.chosen);
    this.curves.forEach((curve) => curve.evaluate());
  }

  choose(curve) {
    this.chosen = curve;
    this.editor.show(curve);
    this.showCode();
    this.draw();
  }

  add() {
    const colour = [...Array(SERIES_COLOURS).keys()].find((one) => this.curves.every((curve) => curve.colour !== one));
    const copy = new Curve(this, { ...this.chosen.toJSON(), colour });
    this.curves.push(copy);
    this.choose(copy);
    copy.evaluate();
  }

  remove() {
    this.curves = this.curves.filter((curve) => curve !== this.chosen);
    this.choose(this.curves.at(-1));
  }

  edited() {
    this.showCode();
    this.chosen.evaluate();
  }

  draw() {
    const tab = (curve) => {
      // By its colour, since `update` may keep the button of an earlier curve.
      const onclick = () => this.choose(this.curves.find((one) => one.colour === curve.colour));
      const attributes = { id: `curve-${curve.colour}`, class: `s${curve.colour}`, "aria-pressed": String(curve === this.chosen), onclick };
      return html("button", attributes, swatch(curve.colour), curve.name[0], curve.fault && " ⚠");
    };
    update(
      byId("curves"),
      this.curves.map(tab),
      html("button", { id: "add", title: "Add a copy of this curve", disabled: this.curves.length === SERIES_COLOURS, onclick: () => this.add() }, "Compare"),
      this.curves.length > 1 && html("button", { id: "remove", onclick: () => this.remove() }, `Remove ${this.chosen.name[0]}`),
    );
    const series = this.curves.map(({ name, colour, xs, ys, fault }) => ({ name: name[0], colour, xs, ys, faint: fault !== null }));
    this.chart.draw({ first: 0, last: this.steps, log: byId("log").checked, series });
    this.editor.explain();
    this.drawCursor();
    byId("copy").disabled = this.chosen.fault !== null;
    memory[EXPLORER_KEY] = JSON.stringify({ steps: this.steps, curves: this.curves });
  }

  drawCursor() {
    const points = this.curves.map(({ colour, atCursor }) => ({ colour, y: atCursor }));
    this.chart.mark({ x: this.cursor, label: `step ${formatCount(this.cursor)}`, points });
    const value = (curve) => (curve.atCursor === undefined ? "–" : formatNumber(curve.atCursor, 6));
    update(byId("readout"), this.curves.map((curve) => legendEntry(curve.colour, curve.name, value(curve))));
  }

  moveCursor(step) {
    this.cursor = byId("scrubber").value = Math.min(Math.max(Math.floor(step) || 0, 0), this.steps);
    if (document.activeElement !== byId("cursor")) byId("cursor").value = this.cursor;
    this.curves.forEach((curve) => curve.follow());
  }

  seek(step) {
    this.pause();
    this.moveCursor(step);
  }

  play() {
    let position = this.cursor < this.steps ? this.cursor : 0;
    let before = null;
    const frame = (now) => {
      const speed = Number(byId("speed").value) || this.steps / 10;
      // A tab that was in the background goes on from where it was.
      position += (speed * Math.min(now - (before ?? now), 250)) / 1000;
      before = now;
      if (Math.floor(position) !== this.cursor) this.moveCursor(position);
      if (position >= this.steps || byId("explorer").hidden) return this.pause();
      this.playing = requestAnimationFrame(frame);
    };
    this.playing = requestAnimationFrame(frame);
    byId("play").textContent = "Pause";
  }

  pause() {
    cancelAnimationFrame(this.playing);
    this.playing = null;
    byId("play").textContent = "Play";
  }

  showCode() {
    const { lr, schedule } = this.chosen;
    const isJson = this.language === "json";
    byId("as-json").setAttribute("aria-pressed", String(isJson));
    byId("as-python").setAttribute("aria-pressed", String(!isJson));
    byId("code").readOnly = !isJson;
    byId("code").value = isJson
      ? toCode({ optimizer: { lr }, schedule }, ["false", "true"])
      : `lr = ${JSON.stringify(lr)}\nschedule = ${toCode(schedule, ["False", "True"])}`;
    byId("code-fault").textContent = "";
    byId("code-hint").textContent = isJson
      ? "A job's configuration, for open_job(config=...) or paramd lr --config. Paste one here to see it."
      : 'For client.open_job(name, optimizer={"type": ..., "lr": lr}, schedule=schedule).';
  }

  // Takes a job's configuration or a bare schedule, in any spelling that the server knows.
  async takeCode() {
    const curve = this.chosen;
    try {
      const given = JSON.parse(byId("code").value);
      const ownRate = given?.optimizer?.lr ?? given?.optimizer?.learning_rate ?? given?.optimizer?.base_lr;
      const lr = ownRate ?? curve.lr;
      const isForm = given?.optimizer !== undefined || (given?.schedule !== undefined && !given.type);
      const { schedule } = await api("v1/preview", { lr, schedule: isForm ? given.schedule : given });
      Object.assign(curve, { lr: Number(lr), schedule });
      byId("code-fault").textContent = isForm && ownRate == null ? `This gives no lr, so the curve keeps ${lr}, whatever the optimizer's default is.` : "";
      this.editor.show(this.chosen);
      curve.evaluate();
    } catch (error) {
      byId("code-fault").textContent = error.message;
    }
  }

  async copy() {
    let copied = true;
    try {
      await navigator.clipboard.writeText(byId("code").value);
    } catch {
      // Browsers offer that only over HTTPS and on localhost.
      byId("code").select();
      copied = document.execCommand("copy");
    }
    byId("copy").textContent = copied ? "Copied" : "Press Ctrl+C";
    setTimeout(() => (byId("copy").textContent = "Copy"), 1500);
  }
}
