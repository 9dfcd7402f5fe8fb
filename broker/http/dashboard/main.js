// Polls /view and renders the response.
import { createCharts } from "./charts.js";
import {
  createChip, createHtml, createMutedText, formatCount, formatDuration, formatPercent, getElement,
  updateChildren,
} from "./rendering.js";
import { createLegend, createTaskDetail, createTaskRows } from "./timeline.js";

const POLL_INTERVAL_MS = 1000;
const FAST_POLL_INTERVAL_MS = 100; // while the broker is still reading a long history
const REQUEST_TIMEOUT_MS = 10000;

let view;
let pinnedTaskNumber; // if undefined, the latest task is selected
let pollTimer;
let latestRequestId = 0;

const formatProgress = ({ round, rounds }) =>
  rounds
    ? `${formatCount(round)} of ${formatCount(rounds)} rounds done`
    : `after round ${formatCount(round)}`;

const createJobLink = (job) =>
  createHtml("a",
    { href: `#${job.name}`, title: job.name, "aria-current": job.name === view.job.name },
    createHtml("b", {}, job.name),
    createChip(job.state),
    createMutedText(formatProgress(job)),
    createHtml("span", { class: `bar ${job.state}` },
      createHtml("i", { style: { width: formatPercent(job.rounds ? job.round / job.rounds : 0) } })));

const createSiteRow = (site) =>
  createHtml("tr", {}, ...[
    site.name,
    createChip(site.phase),
    formatDuration(site.seconds),
    site.left_out ? `${formatCount(site.left_out)}×` : "",
    site.cause,
  ].map((cell) => createHtml("td", {}, cell)));

function renderTimeline({ tasks }) {
  const selectedTask = tasks.find((task) => task.number === pinnedTaskNumber) ?? tasks.at(-1);
  getElement("timeline").hidden = !selectedTask;
  updateChildren(getElement("tasks"), createTaskRows(tasks, selectedTask));
  updateChildren(getElement("task"), selectedTask ? createTaskDetail(selectedTask) : []);
}

function renderSites({ phases, sites, matches }) {
  const chips = Object.entries(phases)
    .map(([phase, siteCount]) => createChip(phase, `${formatCount(siteCount)} ${phase}`));
  updateChildren(getElement("phases"), chips);
  updateChildren(getElement("sites"), sites.map(createSiteRow));
  getElement("omitted-sites").textContent =
    matches > sites.length ? `${formatCount(matches - sites.length)} more: search by name.`
    : matches === 0 ? "No sites."
    : "";
}

function renderJob(job) {
  const checkpoint = job.saved_round && `round ${formatCount(job.saved_round)} is saved`;
  const summary = [job.workflow || "custom controller", formatProgress(job), checkpoint];
  updateChildren(getElement("heading"), [
    createHtml("h1", {}, job.name),
    createChip(job.state),
    createMutedText(summary.filter(Boolean).join(" · ")),
  ]);
  getElement("job-error").hidden = !job.error;
  getElement("job-error").textContent = job.error;
  updateChildren(getElement("curves"), createCharts(job.curves));
  renderTimeline(job);
  renderSites(job);
}

function renderView() {
  document.title = view.job ? `${view.job.name} · fedmq` : "fedmq";
  getElement("version").textContent = view.version;
  getElement("empty").hidden = Boolean(view.job);
  getElement("job").hidden = !view.job;
  updateChildren(getElement("jobs"), view.jobs.map(createJobLink));
  if (view.job) renderJob(view.job);
}

// Returns { newView } on success, { isUnauthorized } on an HTTP error, and {} on any other failure.
async function fetchView() {
  const site = getElement("filter").value;
  const query = new URLSearchParams({ job: location.hash.slice(1), site });
  const { token } = sessionStorage;
  try {
    const response = await fetch(`view?${query}`, {
      headers: token ? { Authorization: `Bearer ${token}` } : {},
      signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS),
    });
    if (!response.ok) return { isUnauthorized: response.status === 401 };
    return { newView: await response.json() };
  } catch {
    return {};
  }
}

// Removing the token from the URL keeps it out of copied links and screenshots.
function moveTokenToSessionStorage() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (!token) return;
  sessionStorage.token = token;
  history.replaceState(null, "", location.pathname);
}

async function refreshView() {
  clearTimeout(pollTimer);
  moveTokenToSessionStorage();
  if (document.hidden) return;
  const requestId = ++latestRequestId;
  const { newView, isUnauthorized } = await fetchView();
  if (requestId !== latestRequestId) return;
  getElement("offline").hidden = Boolean(newView || isUnauthorized);
  getElement("login").hidden = !isUnauthorized;
  getElement("invalid-token").hidden = !sessionStorage.token;
  if (isUnauthorized) return;
  const intervalMs = newView?.job?.is_behind ? FAST_POLL_INTERVAL_MS : POLL_INTERVAL_MS;
  pollTimer = setTimeout(refreshView, intervalMs);
  view = newView ?? view;
  if (newView) renderView();
}

getElement("login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.token = getElement("token").value.trim();
  refreshView();
});
getElement("tasks").addEventListener("click", ({ target }) => {
  const taskNumber = Number(target.closest("button")?.dataset.task);
  pinnedTaskNumber = taskNumber === pinnedTaskNumber ? undefined : taskNumber;
  renderTimeline(view.job);
});
getElement("filter").addEventListener("input", refreshView);
document.addEventListener("visibilitychange", refreshView);
window.addEventListener("hashchange", () => {
  pinnedTaskNumber = undefined;
  refreshView();
});
updateChildren(getElement("legend"), createLegend());
refreshView();
