// Charts over time, of the cluster, a node or a job. They refresh while the page is visible.
import { throttle } from "./throttle.js";
import { COLOURS, CONFIG, asText, loadPlotly, themed } from "./plot.js";

const REFRESH_MS = 5000;
const DASHES = ["solid", "dot", "dash"];
const section = document.querySelector("[data-charts]");
const period = section.querySelector("[data-period]");
const legend = section.querySelector("[data-legend]"); // shared by charts of the same lines
let lines = [];
let fetchedAt = 0;

/** Plotly knows no time zones, so it is given the reader's wall clock. */
function wallClock(seconds) {
  const moment = new Date(seconds * 1000);
  return new Date(moment - moment.getTimezoneOffset() * 60_000).toISOString().slice(0, 19);
}

/** Around a single sample, Plotly would draw an axis of two milliseconds. */
function timeRange(own) {
  const [first, ...others] = new Set(own.flatMap((line) => line.times));
  return first && !others.length ? { range: [first - 30, first + 30].map(wallClock) } : {};
}

function draw(chart) {
  const [theme, grid] = themed(chart);
  const divide = Number(chart.dataset.divide ?? 1);
  const own = lines.filter((line) => line.chart === chart.dataset.chart);
  const values = own.flatMap((line) => line.values).filter((value) => value !== null);
  const empty = values.length === 0;
  const top = Number(chart.dataset.max ?? Math.max(values.reduce((a, b) => Math.max(a, b), 0) / divide, 4));
  const traces = own.map((line, index) => ({
    name: asText(line.label),
    x: line.times.map(wallClock),
    y: line.values.map((value) => (value === null ? null : value / divide)),
    mode: line.times.length < 12 ? "lines+markers" : "lines",
    marker: { size: 4 },
    line: { width: 1.6, color: COLOURS[index % COLOURS.length], dash: DASHES[index % DASHES.length] },
  }));
  const layout = {
    ...theme,
    uirevision: period?.value ?? "job", // an update keeps the reader's zoom
    showlegend: !empty && own.length > 1 && !legend,
    xaxis: { type: "date", showgrid: false, visible: !empty, nticks: 5, ...timeRange(own) },
    yaxis: { gridcolor: grid, zerolinecolor: grid, range: [0, top * 1.05], fixedrange: true, visible: !empty, hoverformat: ".1~f" },
    annotations: empty ? [{ text: "No samples", showarrow: false, xref: "paper", yref: "paper", x: 0.5, y: 0.5 }] : [],
  };
  Plotly.react(chart, traces, layout, CONFIG);
}

function drawLegend() {
  const labels = lines.filter((line) => line.chart === lines[0].chart).map((line) => line.label);
  if (labels.length < 2 || labels.length > 16 || legend.children.length === labels.length) return;
  legend.replaceChildren(
    ...labels.map((label, index) => {
      const [item, sample] = [document.createElement("li"), document.createElement("i")];
      sample.style.borderTop = `2px ${["solid", "dotted", "dashed"][index % DASHES.length]} ${COLOURS[index % COLOURS.length]}`;
      item.append(sample, label);
      return item;
    }),
  );
}

function drawAll() {
  section.querySelectorAll("[data-chart]").forEach(draw);
  if (legend) drawLegend();
}

async function refresh() {
  const wanted = period?.value ?? "";
  fetchedAt = Date.now();
  try {
    const answer = await (await fetch(`${section.dataset.charts}?period=${wanted}`, { redirect: "error" })).json();
    if (wanted === (period?.value ?? "")) lines = answer.lines;
  } catch {
    return; // the portal is away; the charts keep what they have
  }
  drawAll();
}

loadPlotly(drawAll).then(() => {
  refresh();
  setInterval(() => {
    const coarse = period && period.value !== "1h";
    if (!document.hidden && Date.now() - fetchedAt > Math.max(coarse ? 60_000 : 0, throttle.pauseMs)) refresh();
  }, REFRESH_MS);
  period?.addEventListener("change", refresh);
});
