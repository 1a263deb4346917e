// Values come straight off the socket. When the cluster's state changes, the page's
// [data-live] parts are fetched again, so that they are drawn in one place: on the server.
import { isSelected, morph } from "./morph.js";
import { keepOpen } from "./socket.js";
import { localizeTimes } from "./times.js";

const REDRAW_EVERY_MS = 10_000;
const STALE_AFTER_S = 5;
const freshness = document.getElementById("freshness");
const search = document.querySelector("[data-highlight]");
let picture;
let heardAt = Date.now();
let drawn = { version: null, at: Date.now() };
let redrawing = false;

const known = (format) => (value) => (value === null ? "–" : format(value));
const percent = known((value) => `${Math.round(value)}%`);
const METRICS = {
  utilization: [0, percent],
  memory: [1, known((mib) => (mib < 1024 ? `${Math.round(mib)} MiB` : `${+(mib / 1024).toFixed(1)} GiB`))],
  temperature: [2, known((degrees) => `${Math.round(degrees)} °C`)],
  power: [3, known((watts) => `${Math.round(watts)} W`)],
};

function write(element, text) {
  if (element && element.textContent !== text && !isSelected(element)) element.textContent = text;
}

function showValues() {
  write(document.querySelector("[data-utilization]"), percent(picture.totals.utilization));
  for (const gpu of document.querySelectorAll("[data-gpu]")) {
    const values = picture.gpus[gpu.dataset.gpu] ?? [null, null, null, null];
    gpu.style.setProperty("--load", `${values[0] ?? 0}%`);
    for (const cell of gpu.querySelectorAll("[data-metric]")) {
      const [index, format] = METRICS[cell.dataset.metric];
      write(cell, format(values[index]));
    }
  }
}

function highlight() {
  const wanted = search?.value.trim().toLowerCase();
  for (const gpu of document.querySelectorAll("#map .gpu")) {
    gpu.classList.toggle("dimmed", Boolean(wanted) && !gpu.title.toLowerCase().includes(wanted));
  }
}

async function redraw() {
  const every = document.querySelector("[data-busy]") ? 0 : REDRAW_EVERY_MS;
  const due = picture && (picture.version !== drawn.version || Date.now() - drawn.at > every);
  if (!due || redrawing || document.hidden) return;
  redrawing = true;
  const version = picture.version;
  try {
    const response = await fetch(location.href, { redirect: "error", signal: AbortSignal.timeout(20_000) });
    if (!response.ok) return;
    const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
    localizeTimes(fresh);
    document.title = fresh.title;
    for (const part of document.querySelectorAll("[data-live], [data-live-part]")) {
      const replacement = fresh.getElementById(part.id);
      if (replacement) morph(part, replacement);
    }
    drawn = { version, at: Date.now() };
    highlight();
    document.dispatchEvent(new Event("redrawn"));
  } catch {
    // The portal is away; the next message tries again.
  } finally {
    redrawing = false;
  }
}

function showAge() {
  const age = Math.round((Date.now() - heardAt) / 1000);
  const stale = age > STALE_AFTER_S;
  freshness.hidden = !picture && !stale;
  freshness.classList.toggle("stale", stale);
  freshness.title = `Updated ${age} s ago`;
  write(freshness, stale ? `○ ${age < 120 ? `${age} s` : `${Math.round(age / 60)} min`} old, reconnecting` : "● Live");
}

keepOpen(
  () => "/ws/cluster/",
  (message) => {
    picture = JSON.parse(message);
    heardAt = Date.now();
    if (!document.hidden) showValues();
    showAge();
    redraw();
  },
);
setInterval(showAge, 1000);
search?.addEventListener("input", highlight);
document.addEventListener("visibilitychange", redraw);
