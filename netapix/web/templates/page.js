// The script of the page that `netapix serve` shows: it posts the form or a file to /predict, and renders the reply.
// Names and cells reach the page only as text nodes, never as markup.
const form = document.querySelector("form");
const fileInput = document.querySelector(".drop input");
const model = fetch("model").then((response) => response.json());

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

const formatNumber = (value) => Number(value.toPrecision(6)).toLocaleString("en", { maximumFractionDigits: 12 });
const row = (name, ...cells) => element("tr", {}, element("th", {}, name), ...cells.map((cell) => element("td", {}, cell)));

// A table of bars for the 12 largest [name, share] pairs.
function barChart(pairs) {
  const rows = pairs.sort((a, b) => b[1] - a[1]).slice(0, 12);
  const bar = (share) => element("div", { className: "bar", style: `width: ${16 * share}rem` });
  return element("table", {}, ...rows.map(([name, share]) => row(name, `${(100 * share).toFixed(1)}%`, bar(share))));
}

const MAX_SHOWN_VALUES = 100;

// The nodes that show one prediction. Its fields tell its kind: an image, labels, a class, a forecast or numbers.
function renderPrediction(prediction, { classes }) {
  const title = (text) => element("h2", {}, text);
  const pngUri = (base64) => `data:image/png;base64,${base64}`;
  if (prediction.png) {
    // The overlay is preferred, since a mask's values may be 0 and 1, which would both look black.
    const picture = element("img", { src: pngUri(prediction.overlay ?? prediction.png), alt: "The answer" });
    document.querySelector("#given").append(picture);
    const link = element("a", { href: pngUri(prediction.png), download: "answer.png" }, "Save it");
    const charts = prediction.shares ? [barChart(Object.entries(prediction.shares))] : [];
    return [title(`${prediction.width} x ${prediction.height}`), link, ...charts];
  }
  if (prediction.labels) {
    return [title(prediction.labels.join(", ") || "no label"), barChart(Object.entries(prediction.probabilities))];
  }
  if ("label" in prediction) {
    const { output, label, probability } = prediction;
    const hasAllProbabilities = output.length === classes.length && output.every((value) => value >= 0 && value <= 1);
    const pairs = hasAllProbabilities ? classes.map((name, index) => [name, output[index]]) : [[label, probability]];
    return [title(label), barChart(pairs)];
  }
  if (prediction.forecast) {
    const { forecast, times } = prediction;
    const steps = forecast.map((values, index) => row(times[index], ...[values].flat().map(formatNumber)));
    return [title(Object.values(prediction.series).join(", ") || "Forecast"), element("table", {}, ...steps)];
  }
  const values = prediction.values ?? { ...prediction.output.slice(0, MAX_SHOWN_VALUES) }; // or else keyed by index
  const rows = Object.entries(values).map(([name, value]) => row(name, formatNumber(value)));
  return [title("Answer"), element("table", {}, ...rows)];
}

const renderWarnings = (prediction) => (prediction.warnings ?? []).map((text) => element("p", { className: "warning" }, text));

// A form field's value. A chosen image file is read as a data URI.
function readField(field) {
  if (field.type !== "file") return field.value;
  return new Promise((resolve) => {
    const reader = new FileReader();
    reader.onloadend = () => resolve(reader.result);
    reader.readAsDataURL(field.files[0]);
  });
}

async function predict(body, type) {
  const container = document.querySelector("#answer");
  container.replaceChildren("Working…");
  try {
    const response = await fetch("predict?overlay=1", { method: "POST", body, headers: { "Content-Type": type } });
    const reply = await response.json();
    const description = await model;
    if (!response.ok) throw new Error(reply.error);
    const render = (prediction) => [...renderPrediction(prediction, description), ...renderWarnings(prediction)];
    container.replaceChildren(...reply.flatMap(render));
  } catch (error) {
    container.replaceChildren(element("p", { className: "warning" }, error.message));
  }
}

function predictFile(file) {
  if (!file) return;
  const preview = element("img", { src: URL.createObjectURL(file), alt: "", onerror: () => preview.remove() });
  document.querySelector("#given").replaceChildren(...(fileInput.dataset.type === "text/csv" ? [] : [preview]));
  predict(file, fileInput.dataset.type);
}

const parseNumbers = (text) => text.trim().split(/\s+/).map(Number);

form.onsubmit = async (event) => {
  event.preventDefault();
  const textarea = document.querySelector("#values");
  const fields = [...form.querySelectorAll("[data-column]")];
  const cells = await Promise.all(fields.map(async (field) => [field.dataset.column, await readField(field)]));
  const body = textarea ? { inputs: [parseNumbers(textarea.value)] } : { rows: [Object.fromEntries(cells)] };
  predict(JSON.stringify(body), "application/json");
};

if (fileInput) {
  fileInput.onchange = () => predictFile(fileInput.files[0]);
  document.ondragover = (event) => event.preventDefault();
  document.ondrop = (event) => {
    event.preventDefault();
    predictFile(event.dataTransfer.files[0]);
  };
}
