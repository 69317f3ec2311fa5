
// The jobs view. The server keeps no history, so the trends begin when the page opens.

const MAX_TABLE_ROWS = 200;
const MAX_TREND_POINTS = 300;
const RATE_SAMPLES = 500;

// A heading that starts with ">" makes its column one of numbers.
function table(headings, items, cellsOf, whenEmpty) {
  if (items.length === 0) return [html("p", { class: "quiet" }, whenEmpty)];
  const kind = (i) => headings[i].startsWith(">") && "number";
  const row = (item) => {
    const cells = cellsOf(item);
    // A short row's last cell takes the rest of the width.
    const span = (i) => i === cells.length - 1 && headings.length - i;
    return html("tr", {}, cells.map((cell, i) => html("td", { class: kind(i), colspan: span(i) }, cell)));
  };
  const head = html("tr", {}, headings.map((text, i) => html("th", { class: kind(i) }, text.replace(">", ""))));
  return [
    html("table", {}, html("thead", {}, head), html("tbody", {}, items.slice(0, MAX_TABLE_ROWS).map(row))),
    items.length > MAX_TABLE_ROWS && html("p", { class: "quiet" }, `and ${formatCount(items.length - MAX_TABLE_ROWS)} more`),
  ];
}

// In the job's order, which an object's keys lose if a name is a number.
function groupsOf(job) {
  const { config } = job;
  return [{ ...config, name: "default" }, ...(config.groups ?? [])].slice(0, SERIES_COLOURS);
}

const plural = (count, noun) => `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;

// Shard 0 leads, or with a map the primary of partition 0.
function leaderOf({ map, shard, shards }) {
  if (!map) return { name: "shard 0", isHere: shard === 0 };
  const address = map.partitions[0]?.copies[0].address;
  return { name: `the leader (${address})`, isHere: address === shards[shard]?.address };
}

// What a node holds of a job. The job's `shards` are by partition, and each copy is as large.
function heldBy(node, map, job) {
  if (!job || !map) return job?.shards[node.shard].memory_bytes;
  const isHeld = ({ copies }) => copies.some((copy) => copy.address === node.address);
  const sizes = map.partitions.filter(isHeld).map(({ partition }) => job.shards[partition]?.memory_bytes);
  return sizes.includes(undefined) ? null : sizes.reduce((sum, size) => sum + size, 0);
}

class JobsView {
  constructor() {
    this.rateChart = new Chart(byId("rate-chart"), "The learning rate by step");
    const ago = (seconds) => (seconds === 0 ? "now" : `${-seconds} s ago`);
    this.paceChart = new Chart(byId("pace-chart"), "Steps a second", { formatX: ago, describeX: (x) => ago(Math.round(x)) });
    this.refresh = coalesced(() => this.load().catch((error) => this.fail(error)));
    byId("job-log").onchange = this.refresh;
    byId("job-explore").onclick = () => {
      explorer.adopt(groupsOf(this.job).map((group) => [group.optimizer.lr, group.schedule]), this.lastStep);
      location.hash = "#explorer";
    };
  }

  // `name` may be empty, for the first job.
  show(name) {
    this.wanted = name;
    this.refresh();
  }

  // A large cluster is asked less often.
  async poll() {
    const began = performance.now();
    if (!byId("jobs").hidden && !document.hidden) await this.refresh();
    setTimeout(() => this.poll(), Math.min(Math.max(1000, 4 * (performance.now() - began)), 10000));
  }

  fail(error) {
    if (!(error instanceof ApiError)) throw error;
    if (error.status === 0 || error.status === 401) return;
    update(byId("job-fault"), error.message);
    byId("job-fault").hidden = false;
    byId("job").hidden = true;
  }

  async load() {
    const cluster = await api("v1/shards");
    let job = null;
    try {
      const { jobs } = await api("v1/jobs");
      const name = this.wanted || jobs[0]?.name;
      const link = (one) =>
        html("a", { href: `#jobs/${encodeURIComponent(one.name)}`, "aria-current": one.name === name && "page" }, one.name, one.error && " ⚠");
      update(byId("job-list"), jobs.map(link));
      byId("no-jobs").hidden = Boolean(name);
      if (name) job = await api(`v1/jobs/${encodeURIComponent(name)}`);
    } finally {
      this.showShards(cluster, job);
      this.showMap(cluster.map);
    }
    const curves = job && !cluster.follows && (await this.loadRates(job));
    const faults = job?.faults ?? [];
    update(byId("job-fault"), faults.map((fault) => html("div", {}, fault)));
    byId("job-fault").hidden = faults.length === 0;
    byId("job").hidden = !job;
    if (!job) return;
    this.remember(job);
    this.showTiles(job, cluster);
    byId("rate-chart").parentElement.hidden = !curves;
    if (curves) this.showRates(job, curves);
    this.showPace();
    this.showDetails(job, cluster);
  }

  async loadRates(job) {
    const groups = groupsOf(job);
    const end = Math.max(...groups.map((group) => job.runs_out[group.name] ?? 0));
    const last = end >= job.step && end > 0 ? end : Math.min(roundUpNicely(Math.max(1.1 * job.step, 100)), 2 ** 53);
    const from = (first) =>
      Promise.all(
        groups.map(({ name }) => {
          const query = new URLSearchParams({ ...sampleSteps(first, last, RATE_SAMPLES), group: name });
          return api(`v1/jobs/${encodeURIComponent(job.name)}/lr?${query}`);
        }),
      );
    // After very many changes a group has forgotten its first rates.
    const answers = await from(0).catch((error) => (error.status === 400 ? from(job.step) : Promise.reject(error)));
    const series = answers.map((answer, colour) => {
      const { name } = groups[colour];
      const { rates, provisional } = answer.groups[name];
      const xs = rates.map((_, i) => answer.first_step + i * answer.stride);
      return { name, colour, xs, ys: rates, knownUntil: provisional ? job.step : null };
    });
    return { first: answers[0].first_step, last, series };
  }

  remember(job) {
    if (this.job?.name !== job.name || job.step < this.job.step) {
      this.paces = [];
      this.trends = new Map();
      this.job = null;
    }
    const time = performance.now() / 1000;
    // Only the leader measures it.
    const pace = job.steps_per_second ?? (this.job && (job.step - this.job.step) / (time - this.time));
    const append = (list, item) => [...list.slice(1 - MAX_TREND_POINTS), item];
    if (pace != null) this.paces = append(this.paces, { time, pace });
    for (const [name, value] of Object.entries(job.metrics)) {
      const trend = this.trends.get(name) ?? [];
      if (trend.at(-1) !== value) this.trends.set(name, append(trend, value));
    }
    Object.assign(this, { job, time });
  }

  showTiles(job, cluster) {
    const tile = (title, value, note) =>
      html("div", { class: "card" }, html("dt", {}, title), html("dd", { class: "value" }, value), html("dd", {}, note));
    const { mode, optimizer, schedule } = job.config;
    const end = job.runs_out.default;
    const pace = this.paces.at(-1)?.pace;
    const saved = job.checkpoint;
    const leader = leaderOf(cluster);
    const isWhole = job.shards.every((shard) => !shard.error);
    update(
      byId("tiles"),
      tile("Step", formatCount(job.step), end == null ? "" : `the schedule ends at ${formatCount(end)}`),
      tile("Steps a second", pace == null ? "–" : formatNumber(pace, 3), pace > 0 && end > job.step ? `${formatSeconds((end - job.step) / pace)} to go` : ""),
      cluster.follows && tile("Lag", formatSeconds(job.lag_seconds), `behind ${cluster.follows}`),
      !cluster.follows && job.config.durability === "log" && job.disk_wait != null &&
        tile("Waits for the disk", `${Math.round(100 * job.disk_wait)}%`, job.disk_wait >= 0.5 ? "the log's disk sets the pace" : "of the last 10 s"),
      tile("Learning rate", formatNumber(job.rates.default), [optimizer.type, schedule?.type].filter(Boolean).join(", ")),
      !cluster.follows && tile("Workers", formatCount(job.workers?.filter((one) => one.role === "worker").length), mode.workers ? `sync, of ${mode.workers}` : mode.type),
      tile("Memory", formatBytes(job.memory_bytes), isWhole ? `${formatCount(job.parameters)} parameters` : `without the ${cluster.map ? "partitions" : "shards"} that are down`),
      !cluster.follows && tile("Last checkpoint", saved ? `${formatSeconds(saved.age_seconds)} ago` : "–", saved ? `of step ${formatCount(saved.step)}` : leader.isHere ? "none since the job started" : `see the page of ${leader.name}`),
    );
  }

  showRates(job, curves) {
    this.lastStep = curves.last;
    this.rateChart.draw({ ...curves, log: byId("job-log").checked });
    const points = curves.series.map(({ name, colour }) => ({ name, colour, y: job.rates[name] }));
    this.rateChart.mark({ x: job.step, label: `step ${formatCount(job.step)}`, points });
    const unseen = Object.keys(job.rates).length - points.length;
    update(
      byId("rate-legend"),
      points.map((point) => legendEntry(point.colour, point.name, formatNumber(point.y))),
      unseen > 0 && html("span", { class: "quiet" }, `and ${unseen} more groups`),
      curves.series.some((one) => one.knownUntil != null) && html("span", { class: "quiet" }, "dashed: metrics may still lower it"),
    );
  }

  showPace() {
    const xs = this.paces.map((one) => one.time - this.time);
    const series = [{ name: "steps a second", colour: 0, xs, ys: this.paces.map((one) => one.pace) }];
    this.paceChart.draw({ first: Math.min(xs[0] ?? 0, -30), last: 0, series });
  }

  showDetails(job, cluster) {
    const leader = leaderOf(cluster);
    const workerCells = (one) => [
      one.rank == null ? one.role : `rank ${one.rank}`, formatCount(one.pushes), formatCount(one.lag_steps),
      formatCount(one.staleness), formatSeconds(one.idle_seconds), one.id,
    ];
    update(
      byId("workers"),
      table(["Who", ">Pushes", ">Lag", ">Staleness", ">Idle", ">Id"], job.workers ?? [], workerCells,
        cluster.follows ? "A follower keeps no list of its readers." : job.workers ? "Nobody has this job open." : `Unknown, since ${leader.name} does not answer.`),
      job.workers?.length > 0 && html("p", { class: "quiet" }, leader.isHere
        ? "Lag: steps since its last push. Staleness: how many steps old that push's weights were."
        : `Only the page of ${leader.name} shows lag and staleness.`),
    );
    const metricCells = ([name, value]) => [name, sparkline(this.trends.get(name)), formatNumber(value, 6)];
    update(byId("reported"), table(["Name", "Trend", ">Last"], Object.entries(job.metrics), metricCells, "None. Workers send them with report_metric."));
    const holdingCells = (one) => [
      one.name, one.shape ? (one.buffer ? `${one.dtype} buffer` : "tensor") : "table",
      (one.shape ?? [one.rows, one.dim]).map(formatCount).join(" × ") || "scalar", one.buffer ? "–" : one.group,
      formatCount(one.candidates), formatCount(one.evicted_rows), formatCount(one.disk_rows), formatBytes(one.memory_bytes),
    ];
    const headings = ["Name", "Kind", "Shape", "Group", ">Candidates", ">Evicted", ">On disk", ">Memory"];
    update(byId("holdings"), table(headings, [...job.tables, ...job.tensors], holdingCells, "None. This job only serves a schedule."));
  }

  showShards(cluster, job) {
    const { map } = cluster;
    const place = (one) => {
      if (!map) return [one.shard, one.address];
      const node = map.nodes.find(({ address, state }) => address === one.address && state !== "replaced");
      return [one.address, node.state, node.zone || "–", node.machine || "–"];
    };
    const cells = (one) => {
      if (one.error) return [...place(one), html("span", { class: "fault", title: one.error }, `No answer: ${one.error}`)];
      const held = heldBy(one, map, job);
      const { memory_used_bytes: used, memory_limit_bytes: limit } = one;
      return [
        ...place(one), one.version, `${one.instruction_set} × ${one.threads}`, held == null ? "–" : formatBytes(held),
        [`${formatBytes(used)} of ${formatBytes(limit)}`, html("meter", { value: used, max: limit, high: 0.9 * limit })],
      ];
    };
    const headings = map ? ["Address", "State", "Zone", "Machine"] : ["Shard", "Address"];
    update(byId("shards-title"), map ? "Nodes" : "Shards");
    update(byId("shards"), table([...headings, "Version", "Computes with", ">This job", ">Memory"], cluster.shards, cells, ""));
  }

  showMap(map) {
    byId("map").hidden = !map;
    if (!map) return;
    const shape = `${plural(map.replicas, "replica")} on ${plural(map.size, "node")}`;
    update(byId("map-summary"), `${shape}, version ${formatCount(map.version)} of the map${map.settled ? "" : ", not settled"}`);
    update(byId("map-faults"), map.faults.map((fault) => html("p", { class: "fault" }, fault)));

    const describeCopy = (copy) => {
      const notes = [
        copy.state,
        copy.lag_steps != null && `${plural(copy.lag_steps, "step")} behind`,
        copy.state === "catching up" && copy.fetched_bytes > 0 && `${formatBytes(copy.fetched_bytes)} fetched`,
        copy.fault,
      ];
      const text = `${copy.address}: ${notes.filter(Boolean).join(", ")}`;
      const kind = copy.state === "down" || copy.fault ? "fault" : copy.state !== "in sync" && "caution";
      return html("div", { class: kind, title: text }, text);
    };
    const partitionCells = ({ partition, live_copies: live, copies }) => [
      partition, html("span", { class: live === 0 ? "fault" : live < map.replicas && "caution" }, `${live} of ${map.replicas}`),
      describeCopy(copies[0]), copies.length > 1 ? copies.slice(1).map(describeCopy) : "–",
    ];
    // Those that lack copies come first, since a long table is cut.
    const lack = (one) => Math.max(map.replicas - one.live_copies, 0);
    const partitions = [...map.partitions].sort((a, b) => lack(b) - lack(a));
    update(byId("partitions"), table(["Partition", "Copies", "Primary", "Standbys"], partitions, partitionCells, "None. The cluster has not formed yet."));

    const eventCells = (one) => [one.time, one.failover ? html("span", { class: "caution" }, "failover") : "", one.text];
    update(byId("failovers"), `${plural(map.failovers, "failover")} so far`);
    update(byId("events"), table(["Time", "Kind", "What happened"], [...map.events].reverse(), eventCells, "None."));
  }
}
