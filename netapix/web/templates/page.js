// The script of the page that `netapix serve` shows. It posts the form or a file, and shows the reply, which the
// server renders whole and escapes. Whatever changes the question first withdraws the answer, and any reply to come.
const form = document.querySelector("form");
const header = document.querySelector("header");
const answer = document.querySelector("#answer");
const dropInput = document.querySelector(".drop input");
let question = new AbortController();

function withdraw() {
  question.abort();
  question = new AbortController();
  answer.replaceChildren();
}

function say(text, className) {
  answer.replaceChildren(Object.assign(document.createElement("p"), { textContent: text, className }));
}

// The server may have been started again with another model, which the header does not describe.
function checkVersion(version) {
  if (!version) return; // from a proxy's own error
  header.hidden = version !== header.dataset.version;
  document.querySelector("#replaced").hidden = !header.hidden;
}

async function errorText(response) {
  const reply = await response.json().catch(() => ({}));
  return reply.error ?? `The server replied with the error ${response.status}.`;
}

// `readBody` is called only after the old answer is withdrawn, since reading a file takes time.
async function ask(readBody, type, name) {
  withdraw();
  const { signal } = question;
  say("Working…", "note");
  try {
    const url = `predict?${new URLSearchParams({ format: "html", name })}`;
    const response = await fetch(url, { method: "POST", body: await readBody(), headers: { "Content-Type": type }, signal });
    const text = await (response.ok ? response.text() : errorText(response));
    if (signal.aborted) return;
    checkVersion(response.headers.get("X-Page-Version"));
    if (response.ok) answer.innerHTML = text;
    else say(text, "warning");
  } catch {
    if (signal.aborted) return;
    say("No reply came. The server may have stopped, or the file may be too large or no longer there.", "warning");
  }
  // As much of it as fits, and in any case its start
  for (const node of [answer, answer.firstElementChild]) node.scrollIntoView({ block: "nearest" });
}

// A field's value. A chosen image file is read as a data URI.
function readField(field) {
  if (field.type !== "file") return field.value;
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(field.files[0]);
  });
}

// Values go as they were typed, so that the server reads them as it reads a file's cells.
async function readForm() {
  const values = document.querySelector("#values");
  if (values) return JSON.stringify({ inputs: [values.value.trim().split(/\s+/)] });
  const fields = [...form.querySelectorAll("[data-column]")];
  const cells = await Promise.all(fields.map(async (field) => [JSON.parse(field.dataset.column), await readField(field)]));
  return JSON.stringify({ rows: [Object.fromEntries(cells)] });
}

function askFile(file) {
  if (file) ask(() => file, dropInput.dataset.type, file.name);
}

form.oninput = withdraw;
form.onsubmit = (event) => {
  event.preventDefault();
  ask(readForm, "application/json", "the form");
};

if (dropInput) {
  dropInput.onchange = () => {
    askFile(dropInput.files[0]);
    dropInput.value = ""; // or choosing the same file again, perhaps after editing it, would be no change
  };
  document.ondragover = (event) => event.preventDefault();
  document.ondrop = (event) => {
    if (!event.dataTransfer.files.length) return; // a text, on its way into a field
    event.preventDefault();
    askFile(event.dataTransfer.files[0]);
  };
}
