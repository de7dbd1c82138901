// A line chart. A series has a label, points [x, y], a colour from 1, and may be dashed, or have a band [x, low, high].

import { fill, h, number, svg } from "./dom.js";

const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [440, 220, 48, 12, 10, 36];

function ticks(low, high, whole) {
  const rough = (high - low || 1) / 4;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max(whole ? 1 : 0, power * [1, 2, 2.5, 5, 10].find((m) => m * power >= rough && !(whole && m === 2.5)));
  const [first, last] = [Math.floor(low / step + 1e-9), Math.ceil(high / step - 1e-9)];
  return Array.from({ length: Math.max(2, last - first + 1) }, (_, at) => (first + at) * step);
}

const range = (values) => values.reduce(([low, high], v) => [Math.min(low, v), Math.max(high, v)], [Infinity, -Infinity]);

export function chart(series, { xLabel, format = number, top = 0, width = WIDTH, height = HEIGHT }) {
  const points = series.flatMap((own) => own.points);
  const [xLow, xHigh] = range(points.map(([x]) => x));
  const xs = ticks(xLow, xHigh, true).filter((x) => x >= xLow && x <= xHigh);
  const ys = ticks(...range([0, top, ...points.map(([, y]) => y)]));
  const X = (x) => LEFT + (xHigh > xLow ? (x - xLow) / (xHigh - xLow) : 0.5) * (width - LEFT - RIGHT);
  const Y = (y) => height - BOTTOM - ((y - ys[0]) / (ys.at(-1) - ys[0])) * (height - TOP - BOTTOM);
  const path = (own) => own.map(([x, y]) => `${X(x).toFixed(1)},${Y(y).toFixed(1)}`).join(" ");
  const rule = svg("line.rule", { y1: TOP, y2: height - BOTTOM, visibility: "hidden" });
  const legend = h("div.legend");

  function read(x) {
    fill(
      legend,
      series.map((own) => {
        const point = x == null ? own.points.at(-1) : own.points.find(([at]) => at === x);
        return h(`span.key.c${own.colour}.${own.dashed ? "dashed" : ""}`, own.label, h("b", point ? format(point[1]) : "–"));
      }),
      x != null && h("span.dim", `at ${number(x)}`),
    );
    rule.setAttribute("visibility", x == null ? "hidden" : "visible");
    if (x != null) for (const end of ["x1", "x2"]) rule.setAttribute(end, X(x));
  }

  function hover(event) {
    const box = event.currentTarget.getBoundingClientRect();
    const distance = ([x]) => Math.abs(X(x) - ((event.clientX - box.left) * width) / box.width);
    read(points.reduce((best, point) => (distance(point) < distance(best) ? point : best))[0]);
  }

  read(null);
  const picture = svg(
    "svg",
    { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": series.map((own) => own.label).join(", "), onpointermove: hover, onpointerleave: () => read(null) },
    ys.map((y) => [
      svg("line.grid", { x1: LEFT, x2: width - RIGHT, y1: Y(y), y2: Y(y) }),
      svg("text", { x: LEFT - 8, y: Y(y) + 4, "text-anchor": "end" }, format(y)),
    ]),
    xs.map((x) => svg("text", { x: X(x), y: height - BOTTOM + 16, "text-anchor": "middle" }, number(x))),
    svg("text", { x: (LEFT + width - RIGHT) / 2, y: height - 3, "text-anchor": "middle" }, xLabel),
    rule,
    series.map((own) =>
      svg(
        `g.series.c${own.colour}.${own.dashed ? "dashed" : ""}`,
        own.band && svg("polygon", { points: path([...own.band, ...own.band.map(([x, , y]) => [x, y]).reverse()]) }),
        svg("polyline", { points: path(own.points) }),
        own.points.length <= 32 && own.points.map(([x, y]) => svg("circle", { cx: X(x), cy: Y(y), r: 2.6 })),
      ),
    ),
  );
  return h("figure.chart", legend, picture);
}
