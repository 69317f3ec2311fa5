
// What the explorer offers for each type of schedule. The server alone evaluates and judges them.

// A slider's scale maps its position, from 0 to 1, to a value and back. `steps` is the plot's length.
const between = (low, high) => ({
  value: (at) => Number((low + (high - low) * at).toFixed(2)),
  position: (value) => (value - low) / (high - low),
});
const whole = (low, high) => ({
  value: (at, steps) => Math.round(low + ((high ?? steps) - low) * at),
  position: (value, steps) => (value - low) / ((high ?? steps) - low || 1),
});
const powers = (low, high, fromZero = true) => ({
  value: (at) => (at === 0 && fromZero ? 0 : Number((10 ** (low + (high - low) * at)).toPrecision(2))),
  position: (value) => (Math.log10(value) - low) / (high - low),
});
// For a factor that is applied at every step, where all that matters is close to 1.
const nearOne = {
  value: (at) => Number((1 - Number((10 ** (-0.3 - 6 * at)).toPrecision(2))).toFixed(10)),
  position: (value) => (value < 1 ? (-Math.log10(1 - value) - 0.3) / 6 : 1),
};
const FRACTION = between(0, 1);
const RATE = powers(-8, 0);

// Text that is no number goes to the server as it is, which then says what is wrong with it.
const parseNumber = (text) => (text.trim() !== "" && Number.isFinite(Number(text)) ? Number(text) : text.trim());
const parseList = (text) => text.split(/[\s,]+/).filter(Boolean).map(parseNumber);
const part = (share, least = 1) => (steps) => Math.max(Math.round(share * steps), least);

// Kinds of keys. `first` is the value to begin with, or a function of the plot's length.
const slider = (scale, first) => ({ scale, first, parse: parseNumber, format: String });
const length = (share, least = 1) => slider(whole(least), part(share, least));
const flag = (first = false) => ({ isFlag: true, first });
const choice = (...choices) => ({ choices, first: choices[0] });
const word = (first) => ({ first, parse: String, format: String });
const list = (first) => ({ first, parse: parseList, format: (items) => items.join(", ") });
const pairs = (first) => ({
  first,
  parse: (text) => text.split(",").filter((item) => item.trim()).map((item) => item.split(":").map(parseNumber)),
  format: (items) => items.map((item) => item.join(": ")).join(", "),
});

// `child` says that it wraps one schedule, and `parts` gives the list of them to begin with.
const SCHEDULES = {
  warmup: {
    about: "Rises from a fraction of the rate, then hands over to the schedule inside. With warmup_prefix, that one starts from its own step 0.",
    keys: { warmup_iters: length(0.1), warmup_factor: slider(FRACTION, 0), warmup_method: choice("linear", "constant"), warmup_prefix: flag() },
    child: true,
  },
  cosine_decay: {
    about: "Falls along half a cosine to alpha times the rate, and stays there.",
    keys: { decay_steps: length(1), alpha: slider(FRACTION, 0) },
  },
  cosine_annealing: {
    about: "Falls along a cosine to eta_min at T_max, and climbs back by twice that.",
    keys: { T_max: length(0.5), eta_min: slider(RATE, 0) },
  },
  cosine_warm_restarts: {
    about: "Cosine cycles, each T_mult times as long and decay_rate times as high as the last. A restart_limit of 0 means no end.",
    keys: { T_0: length(1 / 7), T_mult: slider(whole(1, 5), 2), eta_min: slider(RATE, 0), decay_rate: slider(FRACTION, 1), restart_limit: slider(whole(0, 10), 0) },
  },
  linear: {
    about: "Moves in a straight line from one fraction of the rate to another.",
    keys: { start_factor: slider(FRACTION, 1), end_factor: slider(FRACTION, 0.1), total_iters: length(1, 0) },
  },
  polynomial: {
    about: "Falls to end_learning_rate along a power of the steps that are left.",
    keys: { steps: length(1), end_learning_rate: slider(RATE, 0), power: slider(between(0, 5), 2), cycle: flag() },
  },
  exponential: {
    about: "Multiplies the rate by gamma at every step.",
    keys: { gamma: slider(nearOne, (steps) => 1 - Number(Math.min(4 / steps, 0.5).toPrecision(1))) },
  },
  step: {
    about: "Multiplies the rate by gamma every step_size steps.",
    keys: { step_size: length(0.25), gamma: slider(between(0.01, 1), 0.5) },
  },
  multistep: {
    about: "Multiplies the rate by gamma at each milestone.",
    keys: { milestones: list((steps) => [part(0.5)(steps), part(0.8, 2)(steps)]), gamma: slider(between(0.01, 1), 0.1) },
  },
  constant: {
    about: "Holds a fraction of the rate for total_iters steps, then the whole rate.",
    keys: { factor: slider(FRACTION, 0.5), total_iters: length(0.2, 0) },
  },
  lambda: {
    about: "Any shape, from points written as step: factor.",
    keys: { points: pairs((steps) => [[0, 0.1], [part(0.3)(steps), 1], [part(1, 2)(steps), 0]]), interpolation: choice("linear", "step") },
  },
  sequential: {
    about: "Each part takes over at its milestone. With interval_rescaling it counts its steps from there.",
    keys: {},
    parts: (steps) => ({
      schedulers: [{ ...newSchedule("linear", part(0.2)(steps)), start_factor: 0.1, end_factor: 1 }, newSchedule("cosine_decay", part(0.8)(steps))],
      milestones: [part(0.2)(steps)],
      interval_rescaling: [true],
    }),
  },
  chained: {
    about: "Each part's rate is the base rate of the next.",
    keys: {},
    parts: (steps) => ({ schedulers: [newSchedule("exponential", steps), newSchedule("cosine_warm_restarts", steps)] }),
  },
  plateau: {
    about: "Multiplies the rate by factor when a reported metric stops improving. The curve shows what the reports below would do.",
    keys: {
      monitor: word("loss"), mode: choice("min", "max"), factor: slider(between(0.01, 0.99), 0.5), patience: slider(whole(0, 20), 2),
      cooldown: slider(whole(0, 20), 0), threshold: slider(powers(-6, -0.1), 1e-4), threshold_mode: choice("rel", "abs"),
      min_lr: slider(RATE, 0), eps: slider(powers(-12, -2), 1e-8),
    },
  },
};

function newSchedule(type, steps) {
  if (!type) return {};
  const { keys, child, parts } = SCHEDULES[type];
  const schedule = { type, ...parts?.(steps) };
  for (const [key, { first }] of Object.entries(keys)) schedule[key] = typeof first === "function" ? first(steps) : first;
  if (child) schedule.scheduler = newSchedule("cosine_decay", steps);
  return schedule;
}
