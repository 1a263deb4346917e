const REFRESH_MS = 5000;
const COLOURS = ["#3b6cf0", "#d98a00", "#8b94a7", "#1fa463", "#a25ae6", "#e0504f", "#12a5b8", "#d6569f"];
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

function draw(chart) {
  const ink = getComputedStyle(chart.previousElementSibling).color;
  const grid = getComputedStyle(section).borderTopColor;
  const divide = Number(chart.dataset.divide ?? 1);
  const own = lines.filter((line) => line.chart === chart.dataset.chart);
  const values = own.flatMap((line) => line.values).filter((value) => value !== null);
  const empty = values.length === 0;
  const top = Number(chart.dataset.max ?? Math.max(values.reduce((a, b) => Math.max(a, b), 0) / divide, 4));
  const traces = own.map((line, index) => ({
    name: line.label.replaceAll("&", "&amp;").replaceAll("<", "&lt;"),
    x: line.times.map(wallClock),
    y: line.values.map((value) => (value === null ? null : value / divide)),
    mode: line.times.length < 12 ? "lines+markers" : "lines",
    marker: { size: 4 },
    line: { width: 1.6, color: COLOURS[index % COLOURS.length], dash: DASHES[index % DASHES.length] },
  }));
  const layout = {
    uirevision: period?.value ?? "job", // an update keeps the reader's zoom
    margin: { l: 38, r: 8, t: 8, b: 40, pad: 5 },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { color: ink, size: 11, family: getComputedStyle(section).fontFamily },
    hovermode: "x unified",
    hoverlabel: { bgcolor: getComputedStyle(section).backgroundColor },
    showlegend: !empty && own.length > 1 && !legend,
    legend: { orientation: "h", y: 1, yanchor: "bottom", font: { size: 10 } },
    xaxis: { type: "date", showgrid: false, visible: !empty, nticks: 5 },
    yaxis: { gridcolor: grid, zerolinecolor: grid, range: [0, top * 1.05], fixedrange: true, visible: !empty, hoverformat: ".1~f" },
    annotations: empty ? [{ text: "No samples", showarrow: false, xref: "paper", yref: "paper", x: 0.5, y: 0.5 }] : [],
  };
  Plotly.react(chart, traces, layout, { displayModeBar: false, responsive: true });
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

const script = Object.assign(document.createElement("script"), { src: document.body.dataset.plotly });
script.onload = () => {
  refresh();
  setInterval(() => {
    const coarse = period && period.value !== "1h";
    if (!document.hidden && (!coarse || Date.now() - fetchedAt > 60_000)) refresh();
  }, REFRESH_MS);
  period?.addEventListener("change", refresh);
  document.addEventListener("theme", drawAll);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawAll);
};
document.head.append(script);
