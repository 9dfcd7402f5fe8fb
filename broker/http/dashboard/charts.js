// One chart per metric, with one line per task name that reports it.
import { computeTicks, createHtml, createSvg, formatNumber, formatPercent } from "./rendering.js";

const METRIC_ORDER = [/loss/i, /acc/i, /./];
const COLOR_COUNT = 4; // the classes line-0 to line-3
const MAX_MARKERS = 40; // a longer line has a marker only on its last point

const getSortKey = (metric) => METRIC_ORDER.findIndex((pattern) => pattern.test(metric));

function computeAxisRange(values, marginFraction) {
  const [min, max] = [Math.min(...values), Math.max(...values)];
  const margin = (max - min) * marginFraction || (min === max ? Math.abs(min) / 10 || 1 : 0);
  return [min - margin, max + margin];
}

function createPlot(curves, getColorClass) {
  const allPoints = curves.flatMap((curve) => curve.points);
  const [minRound, maxRound] = computeAxisRange(allPoints.map(([round]) => round), 0);
  const [minValue, maxValue] = computeAxisRange(allPoints.map(([, value]) => value), 0.08);
  const getX = (round) => (round - minRound) / (maxRound - minRound);
  const getY = (value) => (maxValue - value) / (maxValue - minValue) || 0;
  const createGridLine = (value) => {
    const y = formatPercent(getY(value));
    return [
      createSvg("line", { x1: 0, x2: "100%", y1: y, y2: y }),
      createSvg("text", { class: "value", x: -8, y }, formatNumber(value)),
    ];
  };
  const createRoundLabel = (round) =>
    createSvg("text", { x: formatPercent(getX(round)), y: "100%", dy: 16 }, String(round));
  const createLine = ({ task, points }) => {
    const formatVertex = ([round, value]) => `${getX(round).toFixed(4)},${getY(value).toFixed(4)}`;
    const createMarker = ([round, value]) =>
      createSvg("circle", { cx: formatPercent(getX(round)), cy: formatPercent(getY(value)), r: 2.5 },
        createSvg("title", {}, `${task}, round ${round}: ${formatNumber(value)}`));
    return createSvg("g", { class: getColorClass(task) },
      createSvg("svg", { viewBox: "0 0 1 1", preserveAspectRatio: "none" },
        createSvg("polyline", { points: points.map(formatVertex).join(" ") })),
      ...(points.length > MAX_MARKERS ? points.slice(-1) : points).map(createMarker));
  };
  return createSvg("svg", { class: "plot" },
    ...computeTicks(minValue, maxValue, 5).flatMap(createGridLine),
    ...computeTicks(minRound, maxRound, 7).filter(Number.isInteger).map(createRoundLabel),
    ...curves.map(createLine));
}

export function createCharts(curves) {
  const tasks = [...new Set(curves.map((curve) => curve.task))];
  const getColorClass = (task) => `line-${tasks.indexOf(task) % COLOR_COUNT}`;
  const createLatestValue = ({ task, points }) =>
    createHtml("span", { class: `chip ${getColorClass(task)}` },
      `${task} `, createHtml("b", {}, formatNumber(points.at(-1)[1])));
  const metrics = [...new Set(curves.map((curve) => curve.metric))];
  return metrics.sort((a, b) => getSortKey(a) - getSortKey(b)).map((metric) => {
    const metricCurves = curves.filter((curve) => curve.metric === metric);
    return createHtml("figure", { class: "card" },
      createHtml("header", {},
        createHtml("h2", { title: metric }, metric),
        createHtml("span", { class: "chips" }, ...metricCurves.map(createLatestValue))),
      createPlot(metricCurves, getColorClass));
  });
}
