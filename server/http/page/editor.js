
// The form for one curve. It changes the curve's schedule in place, which is plain JSON.

const SLIDER_NOTCHES = 1000;

class Editor {
  // `steps()` gives the plot's length, and `changed()` is called after each edit.
  constructor(container, steps, changed) {
    Object.assign(this, { container, steps, changed });
  }

  show(curve) {
    this.curve = curve;
    // By the path that the server's errors use, such as "schedule.scheduler" or "schedule:gamma".
    this.places = new Map();
    const focused = this.container.contains(document.activeElement) && document.activeElement.id;
    const root = this.node(curve.schedule, "schedule", (schedule) => (curve.schedule = schedule), "No schedule");
    const reports = curve.schedule.type !== "plateau" ? [] : [
      this.field("request:metrics", "reports", list(), curve, "metrics"),
      this.field("every", "steps between", slider(whole(1)), curve, "every"),
    ];
    this.warnings = html("p", { class: "caution" });
    this.container.replaceChildren(this.field("request:lr", "lr", slider(powers(-6, 0, false)), curve, "lr"), root, ...reports, this.warnings);
    if (focused) byId(focused)?.focus();
    this.explain();
  }

  restructure(change) {
    change();
    this.show(this.curve);
    this.changed();
  }

  // Puts the curve's fault under the field that it is about, or else under its schedule.
  explain() {
    for (const { note, input } of this.places.values()) {
      note.textContent = "";
      input?.removeAttribute("aria-invalid");
    }
    this.warnings.textContent = this.curve.warnings.join(" ");
    const fault = this.curve.fault;
    if (!fault) return;
    const [, path, complaint] = fault.match(/^([\w.[\]]+): (.*)$/s) ?? [fault, "request", fault];
    const [, key, index] = complaint.match(/'(\w+)(\[\d+\])?/) ?? [];
    const names = [`${path}:${key}${index}`, `${path}:${key}`, /^the base rate/.test(fault) && "request:lr", /^metric /.test(fault) && "request:metrics", path, "schedule"];
    const { note, input } = names.map((name) => this.places.get(name)).find(Boolean);
    note.textContent = complaint;
    input?.setAttribute("aria-invalid", "true");
  }

  // Edits `owner[key]`.
  field(place, label, kind, owner, key) {
    const id = `key-${place}`;
    const note = html("p", { id: `${id}-fault`, class: "fault", role: "alert" });
    const common = { id, "aria-describedby": note.id };
    const set = (value) => {
      owner[key] = value;
      this.changed();
    };
    let input;
    let range = null;
    if (kind.isFlag) {
      input = html("input", { ...common, type: "checkbox", checked: owner[key], onchange: () => set(input.checked) });
    } else if (kind.choices) {
      const options = kind.choices.map((name) => html("option", { selected: name === owner[key] }, name));
      input = html("select", { ...common, onchange: () => set(input.value) }, options);
    } else {
      const follow = () => {
        const position = range && kind.scale.position(owner[key], this.steps());
        if (range) range.value = SLIDER_NOTCHES * Math.min(Math.max(position || 0, 0), 1);
      };
      const oninput = () => {
        set(kind.parse(input.value));
        follow();
      };
      const slide = () => {
        set(kind.scale.value(range.value / SLIDER_NOTCHES, this.steps()));
        input.value = owner[key];
      };
      input = html("input", { ...common, value: kind.format(owner[key]), autocomplete: "off", spellcheck: "false", oninput });
      if (kind.scale) range = html("input", { id: `${id}-slider`, type: "range", min: 0, max: SLIDER_NOTCHES, "aria-label": label, oninput: slide });
      follow();
    }
    this.places.set(place, { note, input });
    const breakable = label.split(/(?<=_)/).flatMap((piece) => [piece, html("wbr")]);
    return html("div", { class: "field" }, html("label", { for: id }, breakable), range, input, note);
  }

  // `replace` takes the schedule of a newly chosen type. With `none` it may also be empty.
  node(schedule, path, replace, none, { remove, first } = {}) {
    const { about = "The rate stays as it is.", keys = {}, child, parts } = SCHEDULES[schedule.type] ?? {};
    const types = Object.keys(SCHEDULES).filter((type) => type !== "plateau" || path === "schedule");
    const choose = () => {
      const chosen = newSchedule(select.value, this.steps());
      // A warm-up goes around what was there.
      if (chosen.scheduler && schedule.type && schedule.type !== "plateau") chosen.scheduler = schedule;
      this.restructure(() => replace(chosen));
    };
    const select = html(
      "select",
      { id: `type-${path}`, "aria-label": `Type of ${path}`, onchange: choose },
      types.map((type) => html("option", { selected: type === schedule.type }, type)),
      none && html("option", { value: "", selected: !schedule.type }, none),
    );
    const note = html("p", { class: "fault", role: "alert" });
    this.places.set(path, { note });
    const setChild = (inner) => (inner.type ? (schedule.scheduler = inner) : delete schedule.scheduler);
    return html(
      "div",
      { class: "node" },
      html("div", { class: "heading" }, select, remove && html("button", { id: `remove-${path}`, onclick: remove }, "Remove")),
      html("p", { class: "quiet" }, about),
      note,
      first ?? [],
      Object.entries(keys).map(([key, kind]) => this.field(`${path}:${key}`, key, kind, schedule, key)),
      child && this.node(schedule.scheduler ?? {}, `${path}.scheduler`, setChild, "Nothing inside"),
      parts ? this.parts(schedule, path) : [],
    );
  }

  parts(schedule, path) {
    const { schedulers, milestones, interval_rescaling: rescaling } = schedule;
    const nodes = schedulers.map((one, i) => {
      const remove = () =>
        this.restructure(() => {
          schedulers.splice(i, 1);
          for (const items of [milestones, rescaling]) items?.splice(Math.max(i - 1, 0), 1);
        });
      const first = milestones && i > 0 ? [
        this.field(`${path}:milestones[${i - 1}]`, "milestone", slider(whole(0)), milestones, i - 1),
        this.field(`${path}:interval_rescaling[${i - 1}]`, "interval_rescaling", flag(), rescaling, i - 1),
      ] : [];
      const options = { first, remove: schedulers.length > 1 && remove };
      return this.node(one, `${path}.schedulers[${i}]`, (other) => (schedulers[i] = other), null, options);
    });
    const add = () =>
      this.restructure(() => {
        const previous = Number(milestones?.at(-1)) || 0;
        const start = milestones ? Math.max(Math.round((previous + this.steps()) / 2), previous + 1) : 0;
        schedulers.push(newSchedule("linear", Math.max(this.steps() - start, 1)));
        milestones?.push(start);
        rescaling?.push(true);
      });
    return [...nodes, html("button", { id: `add-${path}`, onclick: add }, "Add a part")];
  }
}
