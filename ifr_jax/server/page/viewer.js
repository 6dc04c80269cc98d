// The large view of the image under the cursor, with its nearest examples and a map of the evidence or the defects.

import { get, pictureOf } from "./api.js";
import { grid } from "./browser.js";
import { classButton } from "./classes.js";
import { $, element, fill, percent } from "./dom.js";
import { guessTag, tag, tagOf, thumbnail } from "./grid.js";
import { UNFAMILIAR, guessOf, labelOf, store, testOf } from "./store.js";

const [FOR, AGAINST, DEFECT] = [
  [255, 204, 0],
  [0, 51, 230],
  [255, 40, 0],
];
const MAX_OPACITY = 0.7;

const [viewer, picture, canvas] = [$("#viewer"), $("#viewer .picture img"), $("#viewer canvas")];
let shown, nearestAt, mapShown; // The image, the version whose neighbours it has, and any map.

export function openViewer() {
  shown = null;
  viewer.showModal();
  drawViewer();
}

const explained = () => labelOf(shown) ?? guessOf(shown)?.label;

export function drawViewer() {
  if (!viewer.open) return;
  if (!grid.current) return viewer.close();
  const [id, { model, classes, learned }] = [grid.current, store.state];
  const image = store.byId.get(id);
  if (id !== shown) {
    [shown, nearestAt] = [id, null];
    hideMap();
    fill($("#viewer-nearest ul"));
    picture.hidden = true;
    if (image) picture.src = pictureOf(id, "large");
  }
  $("#viewer-name").textContent = picture.alt = image?.name ?? "An image from another folder";
  $("#previous").disabled = grid.cursor === 0;
  $("#next").disabled = grid.cursor === grid.ids.length - 1;
  $("#viewer-map").hidden = $("#viewer-nearest").hidden = !(image && model);
  $("#explain").hidden = !explained() || model?.classes.length < 2;
  $("#defects").hidden = !model?.normal;
  fill($("#explain"), element("bdi", {}, `Why “${explained()}”?`), element("kbd", {}, "E"));
  fill($("#viewer-verdict"), ...verdict(id));
  fill($("#viewer-classes"), ...classes.map((name) => classButton(name)));
  if (image && model && nearestAt !== learned) drawNearest(id, learned);
}

function verdict(id) {
  const [label, guess, test] = [labelOf(id), guessOf(id), testOf(id)];
  const line = (words, ...more) => element("p", {}, element("span", { className: "note" }, words), ...more);
  if (label !== null) return [line("Your label", tagOf(id)), test && line("When left out", guessTag(test))];
  if (!guess) return [line("", tagOf(id))];
  const familiarity = guess.familiarity < UNFAMILIAR ? "unlike your labelled images" : percent(guess.familiarity);
  return [line("The guess", guessTag(guess)), guess.familiarity !== null && line("Familiarity", familiarity)];
}

async function drawNearest(id, learned) {
  nearestAt = learned;
  const ids = await get(`images/${id}/nearest`).catch(() => []);
  const item = (other) => element("li", {}, thumbnail(other), tag("own", labelOf(other)));
  if (id === shown) fill($("#viewer-nearest ul"), ...ids.filter((other) => labelOf(other) !== null).map(item));
}

function hideMap() {
  [mapShown, canvas.hidden] = [null, true];
  fill($("#map-key"));
}

/** Shows or hides the "evidence" or the "defects". */
export async function toggleMap(kind) {
  const [wasShown, button] = [mapShown?.kind, $(kind === "evidence" ? "#explain" : "#defects")];
  hideMap();
  if (wasShown === kind || !button.checkVisibility()) return;
  const asked = (mapShown = { kind });
  const swatch = (colour, words) =>
    element("span", {}, element("span", { className: "dot", "--colour": `rgb(${colour})` }), words);
  fill(
    $("#map-key"),
    element(
      "span",
      { className: "busy" },
      kind === "evidence" ? "Covering each part in turn, which takes some seconds…" : "Looking…",
    ),
  );
  try {
    const { values, frame } = await get(`images/${shown}/${kind}?label=${encodeURIComponent(explained())}`);
    if (asked !== mapShown) return;
    const limit = kind === "evidence" ? Math.max(...values.flat().map(Math.abs)) : 1;
    paint(values, frame, limit || 1, kind === "evidence" ? FOR : DEFECT);
    if (kind === "defects") fill($("#map-key"), swatch(DEFECT, "Unlike the normal images, on one scale for all"));
    else
      fill(
        $("#map-key"),
        swatch(FOR, "For it"),
        swatch(AGAINST, "Against it"),
        `Up to ${limit.toPrecision(2)} in log-odds`,
      );
  } catch (refusal) {
    if (asked === mapShown) fill($("#map-key"), element("span", { className: "error" }, refusal.message));
  }
}

/** Tints the middle of the picture. `frame` has the shares of its width and height that the map spans. */
function paint(values, frame, limit, colour) {
  const tint = new ImageData(values[0].length, values.length);
  values.flat().forEach((value, place) => {
    tint.data.set(
      [...(value > 0 ? colour : AGAINST), 255 * MAX_OPACITY * Math.min(1, Math.abs(value) / limit)],
      4 * place,
    );
  });
  Object.assign(canvas, { width: tint.width, height: tint.height, hidden: false });
  Object.assign(canvas.style, { width: `${100 * frame[0]}%`, height: `${100 * frame[1]}%` });
  canvas.getContext("2d").putImageData(tint, 0, 0);
}

picture.onload = () => {
  picture.parentNode.style.setProperty("--ratio", picture.naturalWidth / picture.naturalHeight);
  picture.hidden = false;
};
$("#explain").onclick = () => toggleMap("evidence");
$("#defects").onclick = () => toggleMap("defects");
$("#previous").onclick = () => grid.moveTo(grid.cursor - 1);
$("#next").onclick = () => grid.moveTo(grid.cursor + 1);
