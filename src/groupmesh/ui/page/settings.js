// A run's settings, and those in which several runs differ.

import { dot, el, put, quiet, table } from "./dom.js";

const shown = (value) => (value === undefined ? "" : typeof value === "string" ? value : JSON.stringify(value));
const keysOf = (runs) => [...new Set(runs.flatMap(({ settings }) => Object.keys(settings)))];

function settings(runs, keys) {
  const rows = keys.map((key) => [el("code", {}, key), ...runs.map((run) => shown(run.settings[key]))]);
  return table(["Setting", ...runs.map(({ name, colour }) => [dot(colour), name])], rows);
}

export function differences(runs) {
  const keys = keysOf(runs).filter((key) => new Set(runs.map((run) => shown(run.settings[key]))).size > 1);
  if (!keys.length) return quiet("These runs have the same settings.");
  return el("details", { open: keys.length <= 8 && "" }, el("summary", {}, `Settings that differ: ${keys.length}`), settings(runs, keys));
}

export const drawSettings = (runs) => put("settings", settings(runs, keysOf(runs)));
