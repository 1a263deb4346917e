// Shows or clears the banner about a stopped scheduler while a page stays open.
import { localizeTimes } from "./times.js";

const EVERY_MS = 10_000;
const place = document.getElementById("pulse");

async function check() {
  if (document.hidden) return;
  try {
    const response = await fetch(place.dataset.url, { redirect: "error", signal: AbortSignal.timeout(EVERY_MS) });
    if (!response.ok) return;
    const fresh = new DOMParser().parseFromString(await response.text(), "text/html").body;
    localizeTimes(fresh);
    if (fresh.textContent.trim() !== place.textContent.trim()) place.replaceChildren(...fresh.childNodes);
  } catch {
    // The portal is away; the next check tries again.
  }
}

setInterval(check, EVERY_MS);
document.addEventListener("visibilitychange", check);
