// A line chart. A series has a `label`, `points` [x, y] and a `colour` from 1. It may have a `dash` from 1,
// a `band` [x, low, high], and `target(x)`: the address of the episodes behind a point.

import { fill, h, svg } from "./dom.js";
import { number, percent } from "./format.js";

const MARGIN = { left: 48, right: 12, top: 10, bottom: 36 };
const MOST_DOTS = 32;

function range(values) {
  const low = values.reduce((a, b) => Math.min(a, b));
  const high = values.reduce((a, b) => Math.max(a, b));
  return [low, high];
}

/** About five round values that span the range. */
function ticks([low, high], whole = false) {
  const rough = (high - low || 1) / 4;
  const power = 10 ** Math.floor(Math.log10(rough));
  const multiples = whole ? [1, 2, 5, 10] : [1, 2, 2.5, 5, 10];
  const round = power * multiples.find((multiple) => multiple * power >= rough);
  const step = whole ? Math.max(1, round) : round;
  const first = Math.floor(low / step + 1e-9);
  const last = Math.ceil(high / step - 1e-9);
  return Array.from({ length: Math.max(2, last - first + 1) }, (_, index) => (first + index) * step);
}

function scale([low, high], from, to) {
  return (value) => from + (to - from) * (high > low ? (value - low) / (high - low) : 0.5);
}

const classesOf = (line) => `c${line.colour}.dash${line.dash ?? 0}`;

function drawSeries(line, xOf, yOf) {
  const path = (points) => points.map(([x, y]) => `${xOf(x).toFixed(1)},${yOf(y).toFixed(1)}`).join(" ");
  const lows = line.band?.map(([x, low]) => [x, low]);
  const highs = line.band?.map(([x, , high]) => [x, high]);
  const dots = line.points.length <= MOST_DOTS ? line.points : [];
  return svg(
    `g.series.${classesOf(line)}`,
    line.band && svg("polygon", { points: path([...lows, ...highs.toReversed()]) }),
    svg("polyline", { points: path(line.points) }),
    dots.map(([x, y]) => svg("circle", { cx: xOf(x), cy: yOf(y), r: 2.6 })),
  );
}

/** The legend's entry for a series: its value at x, or with no x its last. */
function legendKey(line, x, format) {
  const point = x == null ? line.points.at(-1) : line.points.find(([at]) => at === x);
  const value = h("b", format(point?.[1]));
  const shown = point && line.target ? h("a.figure", { href: line.target(point[0]) }, value) : value;
  return h(`span.key.${classesOf(line)}`, line.label, shown);
}

export function chart(series, { xLabel, format = number, top = 0, width = 440, height = 220 }) {
  const points = series.flatMap((line) => line.points.map(([x, y]) => ({ x, y, line })));
  const [xLow, xHigh] = range(points.map(({ x }) => x));
  const xTicks = ticks([xLow, xHigh], true).filter((x) => x >= xLow && x <= xHigh);
  const yTicks = ticks(range([0, top, ...points.map(({ y }) => y)]));
  const right = width - MARGIN.right;
  const bottom = height - MARGIN.bottom;
  const xOf = scale([xLow, xHigh], MARGIN.left, right);
  const yOf = scale(range(yTicks), bottom, MARGIN.top);
  const tickLabel = format === percent ? (y) => `${number(100 * y)}%` : number;

  const rule = svg("line.rule", { y1: MARGIN.top, y2: bottom });
  const legend = h("div.legend");

  function showValuesAt(x) {
    const keys = series.map((line) => legendKey(line, x, format));
    fill(legend, keys, x != null && h("span.dim", `at ${number(x)}`));
    rule.setAttribute("visibility", x == null ? "hidden" : "visible");
    rule.setAttribute("transform", `translate(${xOf(x ?? xLow)})`);
  }

  /** The point nearest to the pointer along x, and among those along y. */
  function pointAt(event) {
    const box = event.currentTarget.getBoundingClientRect();
    const x = ((event.clientX - box.left) * width) / box.width;
    const y = ((event.clientY - box.top) * height) / box.height;
    const distance = (point) => height * Math.abs(xOf(point.x) - x) + Math.abs(yOf(point.y) - y);
    return points.reduce((best, point) => (distance(point) < distance(best) ? point : best));
  }

  function openEpisodes(event) {
    const { x, line } = pointAt(event);
    if (line.target) location.hash = line.target(x);
  }

  showValuesAt(null);
  const picture = svg(
    `svg.${series.some((line) => line.target) ? "opens" : ""}`,
    {
      viewBox: `0 0 ${width} ${height}`,
      role: "img",
      "aria-label": series.map((line) => line.label).join(", "),
      onpointermove: (event) => showValuesAt(pointAt(event).x),
      onpointerleave: () => showValuesAt(null),
      onclick: openEpisodes,
    },
    yTicks.map((y) => [
      svg("line.grid", { x1: MARGIN.left, x2: right, y1: yOf(y), y2: yOf(y) }),
      svg("text", { x: MARGIN.left - 8, y: yOf(y) + 4, "text-anchor": "end" }, tickLabel(y)),
    ]),
    xTicks.map((x) => svg("text", { x: xOf(x), y: bottom + 16, "text-anchor": "middle" }, number(x))),
    svg("text", { x: (MARGIN.left + right) / 2, y: height - 3, "text-anchor": "middle" }, xLabel),
    rule,
    series.map((line) => drawSeries(line, xOf, yOf)),
  );
  return h("figure.chart", legend, picture);
}
