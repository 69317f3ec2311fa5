"use strict";

// Elements, numbers and requests. Text from the server only ever becomes text nodes.

const SERIES_COLOURS = 8;
const TOKEN_KEY = "paramd.token";

const byId = (id) => document.getElementById(id);

// Attributes that start with "on" are listeners. Those that are false or null are left out.
function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) node.setAttribute(name, value === true ? "" : value);
  }
  node.append(...children.flat().filter((child) => child != null && child !== false));
  return node;
}
const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Leaves what has not changed alone, so that a selection or the focus outlives a refresh.
function update(parent, ...children) {
  const patch = (old, fresh) => {
    if (old.isEqualNode(fresh)) return;
    const alike = old.childNodes.length === fresh.childNodes.length && old.cloneNode().isEqualNode(fresh.cloneNode());
    if (!alike) return old.replaceWith(fresh);
    [...fresh.childNodes].forEach((child, i) => patch(old.childNodes[i], child));
  };
  const fresh = [...html("div", {}, ...children).childNodes];
  if (fresh.length !== parent.childNodes.length) return parent.replaceChildren(...fresh);
  fresh.forEach((child, i) => patch(parent.childNodes[i], child));
}

const swatch = (colour) => html("span", { class: `swatch s${colour}` });
const legendEntry = (colour, name, value) => html("span", {}, swatch(colour), `${name} `, html("b", {}, value));

const formatCount = (count) => (count == null ? "–" : count.toLocaleString("en-US"));

// JSON has no infinity, so a rate that overflows arrives as null.
function formatNumber(value, digits = 4) {
  if (value == null) return "∞";
  const rounded = Number(value.toPrecision(digits));
  const size = Math.abs(rounded);
  return size !== 0 && (size < 1e-4 || size >= 1e6) ? rounded.toExponential().replace("+", "") : String(rounded);
}

function formatBytes(bytes) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), units.length - 1);
  return `${(bytes / 1024 ** power).toFixed(power === 0 ? 0 : 1)} ${units[power]}`;
}

function formatSeconds(seconds) {
  if (seconds < 120) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

// 1, 2 or 5 times a power of ten.
function roundUpNicely(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 5, 10].map((factor) => factor * power).find((nice) => nice >= value * (1 - 1e-9));
}

// At most `most` + 1 evenly spaced steps from `first`, the last of them at or just past `last`.
function sampleSteps(first, last, most) {
  const stride = Math.max(Math.ceil((last - first) / most), 1);
  const gaps = Math.min(Math.ceil((last - first) / stride), Math.floor((2 ** 53 - first) / stride));
  return { step: first, stride, count: gaps + 1 };
}

// A browser may forbid storage. The page then forgets on each load.
const memory = (() => {
  try {
    return window.sessionStorage ?? {};
  } catch {
    return {};
  }
})();

class ApiError extends Error {
  // `status` is 0 if the server did not answer.
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

// Paths are relative, so the page works behind a proxy that adds a prefix.
async function api(path, body) {
  const headers = memory[TOKEN_KEY] ? { Authorization: `Bearer ${memory[TOKEN_KEY]}` } : {};
  const sending = body === undefined ? {} : { method: "POST", body: JSON.stringify(body) };
  const response = await fetch(path, { headers, signal: AbortSignal.timeout(15000), ...sending }).catch(() => null);
  const outage = "The server does not answer, so what you see may be out of date.";
  update(byId("outage"), response ? "" : outage);
  byId("outage").hidden = response !== null;
  if (!response) throw new ApiError(0, outage);
  const json = await response.json().catch(() => ({ error: `${response.status} ${response.statusText}` }));
  if (response.status === 401) askForToken(json.error);
  if (!response.ok) throw new ApiError(response.status, json.error);
  return json;
}

// Runs `work` now, or once more when the run that is under way ends. So a slider that is dragged
// keeps one request in flight, and its last position is always drawn.
function coalesced(work) {
  let running = false;
  let wanted = false;
  return async () => {
    wanted = true;
    if (running) return;
    running = true;
    try {
      while (wanted) {
        wanted = false;
        await work();
      }
    } finally {
      running = false;
    }
  };
}
