// The large view of the image under the cursor, with its nearest examples and a map of the evidence or the defects.

import { get, pictureOf } from "./api.js";
import { grid } from "./browser.js";
import { classButton } from "./classes.js";
import { $, element, fill, percent } from "./dom.js";
import { guessTag, tag, tagOf, thumbnail } from "./grid.js";
import { UNFAMILIAR, guessOf, labelOf, store, testOf } from "./store.js";

const FOR = [255, 204, 0];
const AGAINST = [0, 51, 230];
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
  $("#defects").hidden = model?.normal === undefined;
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
  const familiarity =
    guess.familiarity < UNFAMILIAR
      ? "unlike your labelled images"
      : `more usual than ${percent(guess.familiarity)} of yours`;
  return [
    line("The guess", guessTag(guess)),
    guess.familiarity !== null && line("Familiarity", familiarity),
    guess.anomaly !== null &&
      line("Anomaly", `${guess.anomaly.toFixed(2)}, ${guess.isFlagged ? "flagged" : "within the normal"}`),
  ];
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

const swatch = (colour, words) =>
  element("span", {}, element("span", { className: "dot", "--colour": `rgb(${colour.slice(0, 3)})` }), words);

/** Each turns the server's answer into rows of RGBA `colours`, the shares of the picture that they span, and a key. */
const MAPS = {
  evidence({ values, frame }) {
    const limit = Math.max(...values.flat().map(Math.abs)) || 1;
    const colour = (value) => [...(value > 0 ? FOR : AGAINST), (255 * MAX_OPACITY * Math.abs(value)) / limit];
    const scale = `Up to ${Number(Math.exp(limit).toPrecision(3))} times the odds`;
    const key = [swatch(FOR, "For it"), swatch(AGAINST, "Against it"), scale];
    return { colours: values.map((row) => row.map(colour)), frame, key };
  },
  defects({ colours, scale }) {
    const marks = scale.slice(1).map(([level, colour]) => swatch(colour, level === 1 ? "1: flagged" : String(level)));
    return { colours, frame: [1, 1], key: ["Anomaly", ...marks] };
  },
};

/** Shows or hides the "evidence" or the "defects". */
export async function toggleMap(kind) {
  const [wasShown, button] = [mapShown?.kind, $(kind === "evidence" ? "#explain" : "#defects")];
  hideMap();
  if (wasShown === kind || !button.checkVisibility()) return;
  const asked = (mapShown = { kind });
  const words = kind === "evidence" ? "Covering each part in turn, which takes some seconds…" : "Looking…";
  fill($("#map-key"), element("span", { className: "busy" }, words));
  try {
    const answer = await get(`images/${shown}/${kind}?label=${encodeURIComponent(explained())}`);
    if (asked === mapShown) paint(MAPS[kind](answer));
  } catch (refusal) {
    if (asked === mapShown) fill($("#map-key"), element("span", { className: "error" }, refusal.message));
  }
}

function paint({ colours, frame, key }) {
  const tint = new ImageData(Uint8ClampedArray.from(colours.flat(2)), colours[0].length);
  Object.assign(canvas, { width: tint.width, height: tint.height, hidden: false });
  Object.assign(canvas.style, { width: `${100 * frame[0]}%`, height: `${100 * frame[1]}%` });
  canvas.getContext("2d").putImageData(tint, 0, 0);
  fill($("#map-key"), ...key);
}

picture.onload = () => {
  picture.parentNode.style.setProperty("--ratio", picture.naturalWidth / picture.naturalHeight);
  picture.hidden = false;
};
$("#explain").onclick = () => toggleMap("evidence");
$("#defects").onclick = () => toggleMap("defects");
$("#previous").onclick = () => grid.moveTo(grid.cursor - 1);
$("#next").onclick = () => grid.moveTo(grid.cursor + 1);
