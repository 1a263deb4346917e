// A snapshot is uploaded as soon as it is chosen, so a form that is refused keeps it.
const input = document.querySelector("[data-upload]");
const state = document.getElementById("archive-state");
const remove = document.getElementById("archive-remove");
const { form } = input;

function attach(id, text) {
  form.elements.snapshot.value = id;
  state.textContent = text;
  remove.hidden = !id;
  form.dispatchEvent(new Event("input"));
}

async function upload(file) {
  const limit = (await (await fetch(input.dataset.upload)).json()).max_bytes;
  if (file.size > limit) throw new Error(`It is larger than the limit of ${limit / 2 ** 20} MiB.`);
  const headers = { "X-CSRFToken": form.elements.csrfmiddlewaretoken.value, "Content-Type": "application/gzip" };
  const response = await fetch(input.dataset.upload, { method: "POST", body: file, headers });
  const answer = await response.json();
  if (!response.ok) throw new Error(Object.values(answer).join(" "));
  return answer;
}

input.addEventListener("change", async () => {
  const [file] = input.files;
  if (!file) return;
  const button = form.querySelector("button.primary");
  button.disabled = true;
  attach("", "Uploading…");
  try {
    const { id, files } = await upload(file);
    attach(id, `${file.name} is attached, with ${files} file${files === 1 ? "" : "s"}.`);
  } catch (error) {
    input.value = "";
    attach("", `${file.name} was refused. ${error.message}`);
  } finally {
    button.disabled = false;
  }
});

remove.addEventListener("click", () => {
  input.value = "";
  attach("", "");
});
