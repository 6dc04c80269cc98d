// The screen "Use": downloads, trying an image, and how to call the API. It is the whole page if there are no images.

import { key, request, upload } from "./api.js";
import { $, chooseFiles, complain, count, element, fill, percent, toast } from "./dom.js";
import { UNFAMILIAR, isLearning, labelledIds, store } from "./store.js";

const MAX_TRIALS = 12;
const MAX_NAMED = 12;

const downloads = [...document.querySelectorAll("[data-file]")];
const command = (shownKey) =>
  `curl -H "Authorization: Bearer ${shownKey}" \\\n  -F file=@photo.jpg ${new URL("api/predict", location)}`;

export function drawUse(model) {
  const named = model && model.classes.slice(0, MAX_NAMED).join(", ") + (model.classes.length > MAX_NAMED ? ", …" : "");
  const accuracy = model?.estimate
    ? ` Its estimated accuracy is ${percent(model.estimate.low)} to ${percent(model.estimate.high)}.`
    : "";
  $("#about").textContent = model
    ? `It knows ${count(model.classes.length, "class", "classes")} from ${count(model.images, "image")}: ${named}.${accuracy}`
    : "There is no classifier yet. Label an image of each of two classes.";
  $("#try").disabled = !model;
  $("#downloads").hidden = !store.state;
  if (!store.state) return;

  const folder = element("code", {}, store.state.folders.model);
  const isStored = store.state.stored && !isLearning();
  fill(
    $("#kept"),
    ...(model
      ? [
          `The classifier is ${isStored ? "saved" : "being saved"} in `,
          folder,
          ", which ",
          element("code", {}, "ifr predict"),
          " and the other commands read.",
        ]
      : ["The classifier will be saved in ", folder, "."]),
  );
  for (const button of downloads) {
    button.disabled =
      button.classList.contains("busy") || (button.dataset.file === "labels.csv" ? !labelledIds().length : !model);
  }
}

async function download(button) {
  const [name, words] = [button.dataset.file, button.textContent];
  Object.assign(button, { disabled: true, textContent: name.endsWith(".onnx") ? "Exporting and checking…" : words });
  button.classList.add("busy");
  try {
    const href = URL.createObjectURL(await (await request(name)).blob());
    element("a", { href, download: name }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
    const left = store.state.waiting + store.state.stale;
    if (name === "guesses.csv" && left) toast(`It lacks the latest guesses for ${count(left, "image")}.`, true);
  } catch (refusal) {
    complain(refusal);
  }
  button.classList.remove("busy");
  Object.assign(button, { disabled: false, textContent: words });
}

export async function tryImages(files) {
  if (files.length > MAX_TRIALS) toast(`Only the first ${MAX_TRIALS} are tried.`);
  await Promise.all(files.slice(0, MAX_TRIALS).map(tryImage));
}

async function tryImage(file) {
  const picture = element("img", { className: "thumbnail", src: URL.createObjectURL(file), alt: "" });
  picture.onload = () => URL.revokeObjectURL(picture.src);
  picture.onerror = () => picture.replaceWith(element("span", { className: "thumbnail missing" }, "No preview"));
  const answer = element("div", {}, element("span", { className: "busy note" }, "Looking…"));
  $("#trials").prepend(
    element("li", {}, picture, element("div", {}, element("p", { className: "note" }, file.name), answer)),
  );
  $("#trials").children[MAX_TRIALS]?.remove();
  try {
    const [{ label, probability, familiarity, anomaly }] = await upload("predict", file);
    const isStrange = (familiarity ?? 1) < UNFAMILIAR;
    fill(
      answer,
      element("p", {}, element("b", {}, String(label)), ` ${percent(probability)}`),
      anomaly > 1 && element("p", { className: "error" }, `It is flagged, with an anomaly of ${anomaly.toFixed(2)}.`),
      isStrange && element("p", { className: "warning" }, "It is unlike the labelled images, so this may be wrong."),
    );
  } catch (refusal) {
    fill(answer, element("p", { className: "error" }, refusal.message));
  }
}

for (const button of downloads) button.onclick = () => download(button);
$("#try").onclick = () => chooseFiles(tryImages);
$("#command").textContent = command("KEY");
$("#openapi").href = `openapi.json?token=${encodeURIComponent(key)}`;
$("#copy").hidden = !navigator.clipboard;
$("#copy").onclick = () => navigator.clipboard.writeText(command(key)).then(() => toast("Copied."), complain);
