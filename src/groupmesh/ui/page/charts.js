// A chart of one figure for several runs. Plotly gets numbers alone: all text is in the caption.

import { dot, el, number, put } from "./dom.js";

const PALETTE = ["#2f7de1", "#e07b10", "#14a085", "#9b59d0", "#e0467f", "#8f8f1a", "#18a3c4", "#a0643c",
  "#7f8790", "#6cc02e", "#b3261e", "#5650c0"];
export const colourOf = (place) => PALETTE[place] ?? `hsl(${Math.round(place * 137.5) % 360}, 60%, ${40 + 10 * (place % 3)}%)`;

const GRID = "rgba(128, 138, 150, 0.22)", INK = "#7d8794";
const STRIDES = { ArrowLeft: -1, ArrowRight: 1, PageUp: -50, PageDown: 50, Home: -Infinity, End: Infinity };

// Points of different curves measured different things, so each curve is a trace of its own.
function traces({ colour, curve: { steps, values, curves, intervals } }) {
  const starts = steps.flatMap((_, n) => (n && curves?.[n] === curves?.[n - 1] ? [] : [n]));
  return starts.map((start, n) => {
    const part = (list) => list.slice(start, starts[n + 1]);
    const reach = (side) => part(values.map((value, at) => Math.abs((intervals[at]?.[side] ?? value) - value)));
    return {
      x: part(steps), y: part(values), hoverinfo: "none",
      mode: steps.length > 40 ? "lines" : "lines+markers",
      line: { color: colour, width: steps.length > 300 ? 1 : 2 }, marker: { size: 5 },
      ...(intervals && { error_y: { array: reach(1), arrayminus: reach(0), color: colour, thickness: 1, width: 0 } }),
    };
  });
}

export class Chart {
  // `open` is given a line and the place of a point. `zoom` is given a range of steps, or null.
  constructor(title, { open, zoom }) {
    Object.assign(this, { open, zoom, readings: el("div", { class: "readings" }), step: null });
    this.plot = el("div", { class: "plot", tabindex: 0, role: "img", "aria-label": title });
    this.node = el("figure", { class: "card" }, el("figcaption", {}, title), this.plot, this.readings);
    this.plot.onkeydown = (event) => this.press(event);
    this.plot.onblur = this.plot.onpointerleave = () => this.read(null);
    this.plot.onfocus = () => this.readings.setAttribute("aria-live", "polite");
  }

  // Each line has a `name`, a `colour` and a `curve`. `marks` are steps, and `range` the zoom.
  draw(lines, marks, range) {
    const key = JSON.stringify([lines, marks, range, this.plot.clientWidth]);
    if (key === this.key) return;
    const isNew = !this.key;
    Object.assign(this, { key, lines });
    const axis = { gridcolor: GRID, zeroline: false, automargin: true, color: INK };
    const span = range ? range[1] - range[0] : Math.max(...lines.map(({ curve }) => curve.steps.at(-1) ?? 0));
    const layout = {
      width: this.plot.clientWidth, height: 150, margin: { l: 36, r: 10, t: 6, b: 22 },
      showlegend: false, hovermode: "x", hoverdistance: -1,
      paper_bgcolor: "transparent", plot_bgcolor: "transparent", font: { size: 11, family: "system-ui, sans-serif" },
      xaxis: { ...axis, tickformat: "d", showspikes: true, spikemode: "across", spikethickness: 1, spikecolor: INK,
        ...(range ? { range: [...range] } : { autorange: true }), ...(span < 6 && { dtick: 1 }) },
      yaxis: { ...axis, fixedrange: true, tickformat: ".6~g", nticks: 5 },
      shapes: marks.map((step) => ({
        type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 1, line: { color: INK, width: 1.5, dash: "dot" },
      })),
    };
    Plotly.react(this.plot, lines.toReversed().flatMap(traces), layout, { displayModeBar: false, showTips: false, doubleClick: "autosize" });
    if (isNew) this.listen();
    this.read(this.step);
  }

  listen() {
    const nearest = ({ points, xvals }) =>
      points.map((point) => point.x).sort((a, b) => Math.abs(a - xvals?.[0]) - Math.abs(b - xvals?.[0]))[0];
    this.plot.on("plotly_hover", (event) => this.read(nearest(event)));
    this.plot.on("plotly_click", (event) => this.choose(this.step ?? nearest(event)));
    this.plot.on("plotly_relayout", (event) => {
      if ("xaxis.range[0]" in event) this.zoom([Math.max(Math.floor(event["xaxis.range[0]"]), 0), Math.ceil(event["xaxis.range[1]"])]);
      else if (event["xaxis.autorange"]) this.zoom(null);
    });
  }

  // Shows each run's point that is nearest to a step, or its last. A value always has its own step.
  read(step) {
    this.step = step;
    put(this.readings, this.lines.map(({ name, colour, curve: { steps, values } }) => {
      const distances = steps.map((at) => Math.abs(at - (step ?? steps.at(-1))));
      const place = distances.lastIndexOf(Math.min(...distances));
      const reading = place < 0 ? "no steps" : [`step ${steps[place]}: `, el("b", {}, number(values[place]))];
      return el("p", { class: "row" }, el("span", { class: "quiet" }, this.lines.length > 1 && [dot(colour), name]), el("span", {}, reading));
    }));
  }

  choose(step) {
    const line = this.lines.find(({ curve }) => curve.steps.includes(step));
    if (line) this.open(line, line.curve.steps.lastIndexOf(step));
  }

  press(event) {
    const steps = [...new Set(this.lines[0].curve.steps)], place = steps.indexOf(this.step ?? steps.at(-1));
    if (event.key === "Enter") this.choose(steps[place]);
    else if (event.key in STRIDES) this.read(steps[Math.min(Math.max(place + STRIDES[event.key], 0), steps.length - 1)]);
    else return;
    event.preventDefault();
  }

  remove() {
    Plotly.purge(this.plot);
    this.node.remove();
  }
}
