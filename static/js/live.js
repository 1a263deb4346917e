// Keeps a page live.
// Totals, values and the map's tiles come straight off the socket. When the cluster's state changes,
// the page's [data-live] parts are fetched again, so that they are drawn in one place: on the server.
import { isSelected, morph } from "./morph.js";
import { throttle } from "./throttle.js";
import { session } from "./session.js";
import { applySizes } from "./sizes.js";
import { keepOpen } from "./socket.js";
import { localizeTimes } from "./times.js";

const REDRAW_EVERY_MS = 10_000;
const [QUICK_MS, REST_FACTOR] = [300, 10]; // a slow page, such as a search among a million jobs, is fetched less often
const SPREAD_MS = 1500;
const SOONER_FOR_OWN = 3; // not at once, since a sweep changes all the time
const STALE_AFTER_S = 5;
const freshness = document.getElementById("freshness");
const search = document.querySelector("[data-highlight]");
let overview;
let heardAt = Date.now();
let drawn = { version: null, at: Date.now(), tookMs: 0 };
let redrawing = false;
let moved = { shown: false, own: false };
let sent = { socket: null, subscription: "" };
let tilesMeanwhile = {};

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

/** The server sends only the nodes that this page shows. */
function tellWhatIsShown(socket) {
  const nodes = [...document.querySelectorAll("[data-node]")].map((node) => node.dataset.node);
  const subscription = JSON.stringify({ nodes, tiles: Boolean(document.getElementById("map")) });
  if (socket !== sent.socket || subscription !== sent.subscription) socket.send(subscription);
  sent = { socket, subscription };
}

function showTiles(tiles) {
  if (!Object.keys(tiles).length) return;
  const parser = document.createElement("template");
  for (const tile of document.querySelectorAll("#map .node :is(.gpu, .caption)")) {
    if (!Object.hasOwn(tiles, tile.dataset.key)) continue;
    parser.innerHTML = tiles[tile.dataset.key];
    const fresh = parser.content.firstChild;
    if (fresh.nodeName === tile.nodeName) morph(tile, fresh);
    else {
      applySizes(fresh);
      tile.replaceWith(fresh);
    }
  }
  highlight();
}

function showValues() {
  for (const total of document.querySelectorAll("[data-total]")) write(total, String(overview.totals[total.dataset.total]));
  write(document.querySelector("[data-utilization]"), percent(overview.totals.utilization));
  for (const gpu of document.querySelectorAll("[data-gpu]")) {
    if (!Object.hasOwn(overview.gpus, gpu.dataset.gpu)) continue;
    const values = overview.gpus[gpu.dataset.gpu] ?? [null, null, null, null];
    gpu.style.setProperty("--load", `${values[0] ?? 0}%`);
    for (const cell of gpu.querySelectorAll("[data-metric]")) {
      const [index, format] = METRICS[cell.dataset.metric];
      write(cell, format(values[index]));
    }
  }
}

function highlight() {
  const wanted = search?.value.trim().toLowerCase();
  for (const gpu of document.querySelectorAll("#map .node .gpu")) {
    const words = [gpu.title, gpu.closest(".node").dataset.key, gpu.closest(".rack").dataset.key];
    gpu.classList.toggle("dimmed", Boolean(wanted) && !words.join("\n").toLowerCase().includes(wanted));
  }
}

async function redraw() {
  const every = document.querySelector("[data-busy]") ? 0 : REDRAW_EVERY_MS;
  const age = Date.now() - drawn.at;
  const due = overview && age >= Math.max(throttle.pauseMs, REST_FACTOR * (drawn.tookMs - QUICK_MS)) && (overview.version !== drawn.version || age > every);
  const concernsMe = moved.shown || (moved.own && age >= throttle.pauseMs / SOONER_FOR_OWN);
  if (!(due || concernsMe) || redrawing || document.hidden || session.state !== "same") return;
  [redrawing, moved, tilesMeanwhile] = [true, { shown: false, own: false }, {}];
  const [version, began] = [overview.version, Date.now()];
  try {
    const response = await fetch(location.href, { headers: { "X-Requested-With": "redraw" }, redirect: "error", signal: AbortSignal.timeout(20_000) });
    if (!response.ok) return;
    const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
    localizeTimes(fresh);
    document.title = fresh.title;
    for (const part of document.querySelectorAll("[data-live], [data-live-part]")) {
      const replacement = fresh.getElementById(part.id);
      if (replacement && !part.parentElement?.closest("[data-live]")) morph(part, replacement);
    }
    drawn = { version, at: Date.now(), tookMs: Date.now() - began };
    showTiles(tilesMeanwhile); // they may be newer than the page
    showValues();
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
  const isOut = session.state === "ended";
  const stale = isOut || age > STALE_AFTER_S;
  freshness.hidden = !overview && !stale;
  freshness.classList.toggle("stale", stale);
  freshness.title = `Updated ${age} s ago`;
  write(freshness, stale ? `○ ${age < 120 ? `${age} s` : `${Math.round(age / 60)} min`} old, ${isOut ? "signed out" : "reconnecting"}` : "● Live");
}

keepOpen(
  () => "/ws/cluster/",
  (message, socket) => {
    overview = JSON.parse(message);
    heardAt = Date.now();
    throttle.pauseMs = overview.pause_s * 1000;
    const job = Number(document.querySelector("[data-job]")?.dataset.job);
    moved.shown ||= overview.moved.jobs.includes(job);
    moved.own ||= overview.moved.owners.includes(document.body.dataset.user);
    Object.assign(tilesMeanwhile, overview.tiles);
    tellWhatIsShown(socket);
    showTiles(overview.tiles);
    if (!document.hidden) showValues();
    showAge();
    // A random delay, or all browsers would fetch at the same moment.
    setTimeout(redraw, Math.random() * Math.min(throttle.pauseMs, SPREAD_MS));
  },
);
setInterval(showAge, 1000);
highlight();
search?.addEventListener("input", highlight);
document.addEventListener("visibilitychange", redraw);
