// A job's curves, each in a chart of its own, or one curve of a sweep's tasks laid over each other.
import { COLOURS, CONFIG, asText, loadPlotly, themed } from "./plot.js";
import { throttle } from "./throttle.js";

const REFRESH_MS = 2000;
const REST_FACTOR = 10; // after a slow answer
const DASHES = ["solid", "dash", "dot"];
const section = document.getElementById("curves");
const head = document.getElementById("curves-head"); // live.js keeps its data fresh
const find = section.querySelector("[data-find]");
const logarithmic = section.querySelector("[data-logarithmic]");
const figures = new Map();
let shown = { text: "", query: null, isFinal: false, charts: [] };
let [plotly, isFetching, restsUntil] = [null, false, 0];

function short(value) {
  if (value === null) return "NaN";
  const rounded = Number(value.toPrecision(5));
  return Math.abs(rounded) < 1e6 ? String(rounded) : rounded.toExponential();
}

function query() {
  const { metricName, tasks } = head.dataset;
  return String(new URLSearchParams(find ? { find: find.value.trim() } : { metric: metricName, tasks }));
}

function figureFor(name) {
  if (!figures.has(name)) {
    const figure = document.createElement("figure");
    figure.append(document.createElement("figcaption"), Object.assign(document.createElement("div"), { className: "curve" }));
    figures.set(name, figure);
  }
  return figures.get(name);
}

function caption(chart) {
  if (!find) return [chart.name];
  const [step, value] = chart.lines[0].points.at(-1);
  return [`${chart.name} `, Object.assign(document.createElement("strong"), { textContent: short(value) }), ` at step ${step.toLocaleString()}`];
}

function trace(line, index) {
  const isBest = String(line.job) === head.dataset.best;
  const isDiverged = line.points.at(-1)[1] === null;
  const place = line.index ?? index; // a task keeps its colour when the order changes
  return {
    name: asText(line.label) + (isBest ? " (best)" : isDiverged && !find ? " (NaN)" : ""),
    x: line.points.map(([step]) => step),
    y: line.points.map(([, value]) => value),
    mode: line.points.length < 30 ? "lines+markers" : "lines",
    marker: { size: 5 },
    line: { width: isBest ? 3 : 1.5, color: COLOURS[place % COLOURS.length], dash: DASHES[Math.floor(place / COLOURS.length) % DASHES.length] },
    hovertemplate: `%{y:.5~g} at step %{x:,}<extra>${find ? "" : "%{fullData.name}"}</extra>`,
  };
}

function draw(chart) {
  const [title, area] = figures.get(chart.name).children;
  title.replaceChildren(...caption(chart));
  const [theme, grid] = themed(area);
  const layout = {
    ...theme,
    margin: { ...theme.margin, b: 24 },
    uirevision: `${chart.name} ${logarithmic.checked}`, // an update keeps the reader's zoom
    hovermode: "closest",
    hoverlabel: { ...theme.hoverlabel, namelength: -1, font: { color: theme.font.color } },
    showlegend: !find,
    legend: { orientation: "h", y: -0.1, yanchor: "top", maxheight: 80, font: { size: 10 } },
    xaxis: { showgrid: false, zeroline: false, nticks: 6 },
    yaxis: { type: logarithmic.checked ? "log" : "linear", gridcolor: grid, zerolinecolor: grid, automargin: true, exponentformat: "e", nticks: 6 },
  };
  // Plotly would draw a constant, such as a learning rate of 0.0003, between -1 and 1.
  const values = new Set(chart.lines.flatMap((line) => line.points.map(([, value]) => value)));
  const [only] = values;
  if (values.size === 1 && only && !logarithmic.checked) layout.yaxis.range = [Math.min(0, 2 * only), Math.max(0, 2 * only)];
  Plotly.react(area, chart.lines.map(trace), layout, CONFIG);
}

function drawAll() {
  const wanted = shown.charts.map((chart) => figureFor(chart.name));
  const area = section.querySelector(".charts");
  for (const [name, figure] of figures) {
    if (wanted.includes(figure)) continue;
    Plotly.purge(figure.lastChild);
    figures.delete(name);
  }
  const hasMoved = wanted.length !== area.children.length || wanted.some((figure, at) => figure !== area.children[at]);
  if (hasMoved) area.replaceChildren(...wanted);
  shown.charts.forEach(draw);
  if (hasMoved) wanted.forEach((figure) => Plotly.Plots.resize(figure.lastChild));
}

async function show(answer) {
  section.hidden &&= !answer.charts.length;
  section.querySelector("[data-note]").textContent = answer.note;
  if (find) find.hidden &&= !answer.note;
  if (section.hidden) return;
  await (plotly ??= loadPlotly(drawAll));
  drawAll();
}

async function refresh() {
  const [asked, isFinal, began] = [query(), "ended" in head.dataset, Date.now()];
  const isDue = asked !== shown.query || (!(isFinal && shown.isFinal) && began >= restsUntil);
  if (!isDue || isFetching || document.hidden) return;
  isFetching = true;
  try {
    const response = await fetch(`${section.dataset.curves}?${asked}`, { redirect: "error" });
    if (!response.ok) return;
    const [text, before] = [await response.text(), shown.text];
    const answer = JSON.parse(text);
    shown = { text, query: asked, isFinal, charts: answer.charts };
    if (text !== before) await show(answer);
  } catch {
    // The portal is away; the charts keep what they have.
  } finally {
    isFetching = false;
    restsUntil = Date.now() + Math.max(throttle.pauseMs, Math.min(REST_FACTOR * (Date.now() - began), 15_000));
  }
}

head.addEventListener("change", ({ target }) => {
  if (target.dataset.resets) target.form.elements[target.dataset.resets].disabled = true; // it is guessed anew
  target.form.submit();
});
logarithmic.addEventListener("change", () => plotly?.then(drawAll));
find?.addEventListener("input", refresh);
document.addEventListener("redrawn", refresh);
setInterval(refresh, REFRESH_MS);
refresh();
