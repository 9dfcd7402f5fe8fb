// The duration of each task, by site and phase. A span is one site's part of a task; task.spans
// starts with the site that finished last or has not finished.
import {
  computeTicks, createChip, createHtml, createMutedText, formatCount, formatDuration,
  formatPercent, sumValues,
} from "./rendering.js";

// In drawing order.
const PHASE_LABELS = {
  gone: "not connected",
  idle: "not started",
  download: "in download",
  training: "in training",
  away: "disconnected",
  queued: "queued at the broker",
  upload: "in upload",
};

const getEndSeconds = (span) => span.start + sumValues(span.seconds);
const getLongestPhase = ({ seconds }) =>
  Object.keys(seconds).sort((a, b) => seconds[b] - seconds[a])[0];

// The broker aggregates from the last reply to the end of the task.
const getAggregationSeconds = ({ status, spans, seconds }) =>
  status === "ok" && spans.length ? Math.max(seconds - getEndSeconds(spans[0]), 0) : 0;

function createBar({ start = 0, seconds = {} }, axisSeconds, aggregationSeconds = 0) {
  const segments = [
    ...Object.keys(PHASE_LABELS).map((phase) => [phase, seconds[phase]]),
    ["broker", aggregationSeconds],
  ];
  const createSegment = ([phase, duration]) =>
    createHtml("i", {
      class: phase,
      title: `${phase}: ${formatDuration(duration)}`,
      style: { width: formatPercent(duration / axisSeconds) },
    });
  return createHtml("span", { class: "bar" },
    createHtml("i", { style: { width: formatPercent(start / axisSeconds) } }),
    ...segments.filter(([, duration]) => duration > 0).map(createSegment));
}

export const createLegend = () => [
  ...["download", "training", "queued", "upload", "away"].map((phase) => createChip(phase)),
  createChip("broker", "averaging"),
];

export function createTaskRows(tasks, selectedTask) {
  const getRoundAttributes = ({ accepted, finished }) =>
    accepted < finished
      ? { class: "error", title: `${formatCount(finished - accepted)} left out` }
      : {};
  const axisSeconds = Math.max(...tasks.map((task) => task.seconds));
  return [...tasks].reverse().map((task) =>
    createHtml("button",
      { class: "row", "data-task": task.number, "aria-pressed": task === selectedTask },
      createHtml("span", {},
        createHtml("b", getRoundAttributes(task), formatCount(task.round)),
        createMutedText(` ${task.name}`)),
      createBar(task.spans[0] ?? {}, axisSeconds, getAggregationSeconds(task)),
      createHtml("span", { class: "time" }, formatDuration(task.seconds)),
      createHtml("span", {}, task.spans[0]?.site ?? "")));
}

// Returns the nodes of a sentence that names what the task is or was waiting for.
function describeBottleneck(task) {
  const [span] = task.spans;
  const pendingCount = sumValues(task.awaited);
  if (pendingCount > 1) {
    const phaseCounts = Object.entries(task.awaited)
      .map(([phase, siteCount]) => `${formatCount(siteCount)} ${PHASE_LABELS[phase]}`);
    return ["Waiting for ", createHtml("b", {}, `${formatCount(pendingCount)} sites`),
      `: ${phaseCounts.join(", ")}`];
  }
  if (pendingCount === 1)
    return ["Waiting for ", createHtml("b", {}, span.site), `, ${PHASE_LABELS[span.phase]}`];
  if (task.status === "open")
    return [task.finished < task.targets ? "Waiting for an available site" : "Averaging"];
  const phase = span && getLongestPhase(span);
  if (!phase) return ["No site delayed this task"];
  if (span.start > span.seconds[phase])
    return [createHtml("b", {}, span.site),
      ` finished last: it started after ${formatDuration(span.start)}`];
  return ["Delayed by ", createHtml("b", {}, span.site),
    `: ${formatDuration(span.seconds[phase])} ${PHASE_LABELS[phase]}`];
}

function createSpanRow(span, axisSeconds) {
  const isExcluded = span.fate && span.fate !== "accepted";
  return createHtml("div", { class: "row" },
    createHtml("span", { title: span.site }, span.site),
    createBar(span, axisSeconds),
    createHtml("span", { class: `time ${isExcluded ? "error" : ""}` },
      isExcluded ? span.fate : formatDuration(getEndSeconds(span)) + (span.phase ? "…" : "")));
}

function createMeanRow(task, axisSeconds) {
  const seconds = Object.fromEntries(
    Object.entries(task.site_seconds).map(([phase, total]) => [phase, total / task.finished]));
  const site = `mean of ${formatCount(task.finished)}`;
  return createSpanRow({ site, start: 0, seconds }, axisSeconds);
}

function createAxis(axisSeconds) {
  const unitSeconds = [3600, 60].find((seconds) => axisSeconds > 4 * seconds) ?? 1;
  const createTickLabel = (tick) =>
    createHtml("span", { style: { left: formatPercent((tick * unitSeconds) / axisSeconds) } },
      tick ? formatDuration(tick * unitSeconds) : "0");
  const ticks = computeTicks(0, axisSeconds / unitSeconds, 5);
  return createHtml("div", { class: "row" },
    createHtml("span", {}), createHtml("span", { class: "axis" }, ...ticks.map(createTickLabel)));
}

export function createTaskDetail(task) {
  const isTruncated = task.finished + sumValues(task.awaited) > task.spans.length;
  const status = task.status === "ok" ? "" : `${task.status} · `;
  const accepted = `${formatCount(task.accepted)} of ${formatCount(task.targets)} accepted`;
  return [
    createHtml("header", {},
      createHtml("h2", {}, `Round ${formatCount(task.round)} · ${task.name}`),
      createMutedText(status + accepted)),
    createHtml("p", { id: "bottleneck" }, ...describeBottleneck(task)),
    ...task.spans.map((span) => createSpanRow(span, task.seconds)),
    ...(isTruncated && task.finished ? [createMeanRow(task, task.seconds)] : []),
    createAxis(task.seconds),
  ];
}
