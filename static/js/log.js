import { isSelected } from "./morph.js";
import { keepOpen } from "./socket.js";
import { Terminal } from "./terminal.js";

const MOST_LINES = 5000;
const view = document.getElementById("log");
let source;
let close = () => {};
let terminal = new Terminal();
let dropped = 0;
let behind = false;

function draw() {
  behind = isSelected(view);
  if (behind) return;
  const following = view.scrollHeight - view.scrollTop - view.clientHeight < 24;
  for (; dropped > 0; dropped--) view.firstChild?.remove();
  let row = view.firstChild;
  for (const line of terminal.lines) {
    row ??= view.appendChild(document.createElement("div"));
    if (row.textContent !== line) row.textContent = line;
    row = row.nextSibling;
  }
  if (following) view.scrollTop = view.scrollHeight;
}

/** The page says whose output to show; that changes when the job starts or is retried. */
function follow() {
  const wanted = document.querySelector("[data-log]")?.dataset.log;
  if (wanted === source) return;
  close();
  [source, terminal, dropped] = [wanted, new Terminal(), 0];
  view.replaceChildren();
  if (!source) return;
  let offset = 0;
  close = keepOpen(
    () => `${source}?offset=${offset}`,
    (data) => {
      if (typeof data === "string") {
        const next = JSON.parse(data).offset;
        terminal.note(`[${(next - offset).toLocaleString()} bytes are not shown here. Download has all that is kept.]`);
        offset = next;
      } else {
        terminal.write(data);
        offset += data.byteLength;
      }
      dropped += terminal.trim(MOST_LINES);
      draw();
    },
  );
}

follow();
document.addEventListener("redrawn", follow);
document.addEventListener("selectionchange", () => behind && draw());
