// What the page knows: the server's latest state, and on top of it the labels that the server has yet to confirm.

import { get, post } from "./api.js";
import { complain, count, toast } from "./dom.js";

const COLOURS = [
  "#2f62d9",
  "#b4530a",
  "#0b7d5c",
  "#b8327d",
  "#6d4bd0",
  "#0c7792",
  "#c0342f",
  "#5f7410",
  "#85593a",
  "#56627a",
];
const RETRY_MILLISECONDS = 1500;
export const UNFAMILIAR = 0.05;

/** `images` are the folder's, as {id, name, place}. `trouble` is the refusal that the last poll met, if any. */
export const store = { state: null, images: [], byId: new Map(), trouble: null, numSending: 0, version: 0 };

const listeners = new Set();
const unconfirmed = new Map(); // From an image's id to {mark, version}.
const history = []; // This tab's changes, as {words, ids, sent}.
let lastSent = Promise.resolve();

export const onChange = (listener) => listeners.add(listener);
const announce = () => listeners.forEach((listener) => listener());

/** Waits for the change that makes something true. */
export const until = (isSo) =>
  new Promise((wake) => {
    const check = () => isSo() && listeners.delete(check) && wake();
    listeners.add(check);
    check();
  });

function markOf(id) {
  return unconfirmed.has(id) ? unconfirmed.get(id).mark : store.state.marks[id];
}

/** Returns the label that a person gave, or null. */
export function labelOf(id) {
  const mark = markOf(id);
  return mark?.[1] === "label" ? mark[0] : null;
}

export const isSkipped = (id) => markOf(id)?.[1] === "skip";
export const isOpen = (id) => labelOf(id) === null && !isSkipped(id);
export const labelledIds = () =>
  [...new Set([...Object.keys(store.state.marks), ...unconfirmed.keys()])].filter((id) => labelOf(id) !== null);

function asGuess(row) {
  if (!store.state.classes.includes(row?.[0])) return null; // Its class may just have been renamed or removed.
  const [label, probability, familiarity = null, anomaly = null] = row;
  const isFlagged = anomaly > 1;
  const isUnnamed = isFlagged && label === store.state.model?.normal?.toString(); // A defect that has no class yet.
  return { label: isUnnamed ? null : label, probability, familiarity, anomaly, isFlagged };
}

/** Returns the classifier's guess as {label, probability, familiarity, anomaly, isFlagged}, or null. */
export const guessOf = (id) => asGuess(store.state.guesses[store.byId.get(id)?.place]);

/** Returns the guess that a labelled image got from a fit without it, or null. */
export const testOf = (id) => asGuess(store.state.tested[id]);

export const colourOf = (label) => COLOURS[Math.max(0, store.state.classes.indexOf(label)) % COLOURS.length];
export const isLearning = () => store.state.learned < Math.max(store.version, store.state.version);
export const isFirstFitDue = () => !store.state.model && isLearning() && new Set(labelledIds().map(labelOf)).size > 1;
export const canUndo = () => history.length > 0;

/** Follows the server's state for good. A hidden tab rests, since a browser allows only a few connections. */
export async function follow(first) {
  take(first);
  for (;;) {
    while (document.hidden)
      await new Promise((wake) => document.addEventListener("visibilitychange", wake, { once: true }));
    const after = store.trouble ? "" : store.state.revision;
    const answer = await get(`state?after=${after}&known=${store.images.length}`).catch((refusal) => refusal);
    store.trouble = answer instanceof Error ? answer : null;
    if (store.trouble) {
      announce();
      await new Promise((wake) => setTimeout(wake, RETRY_MILLISECONDS));
    } else if (answer.session === first.session) take(answer);
    else return location.reload();
  }
}

function take(state) {
  store.state = state;
  for (const [id, name] of state.images) {
    const image = { id, name, place: store.images.length };
    store.images.push(image);
    store.byId.set(id, image);
  }
  forgetConfirmed();
  announce();
}

function forgetConfirmed() {
  for (const [id, { version }] of unconfirmed) if (version <= store.state.version) unconfirmed.delete(id);
}

/** Sends a change after all earlier ones. `marks` show at once, and go again if the server refuses. */
function send(path, body, marks = []) {
  const entries = marks.map(([id, mark]) => [id, { mark, version: Infinity }]);
  for (const [id, entry] of entries) unconfirmed.set(id, entry);
  const settle = (version) => {
    for (const [, entry] of entries) entry.version = version;
    store.version = Math.max(store.version, version);
    store.numSending--;
    forgetConfirmed();
    announce();
  };
  store.numSending++;
  const sent = lastSent.then(async () => post(path, await body));
  lastSent = sent.then(
    ({ version }) => settle(version),
    () => settle(0),
  );
  return sent;
}

/** Makes a change that can be undone. `words` name it in a message. */
export function change(words, path, body, marks = []) {
  const step = { words, ids: marks.map(([id]) => id), sent: send(path, body, marks) };
  history.push(step);
  step.sent.catch(() => history.includes(step) && history.splice(history.indexOf(step), 1));
  announce();
  return step.sent;
}

/** Takes pairs of an image's id and a class, or null for no label. */
export function setLabels(pairs) {
  const marks = pairs.map(([id, label]) => [id, label === null ? null : [label, "label"]]);
  const words = `${pairs[0][1] === null ? "unlabelling" : "labelling"} ${count(pairs.length, "image")}`;
  change(words, "labels", { labels: Object.fromEntries(pairs) }, marks).catch(complain);
}

export function skip(ids) {
  const marks = ids.map((id) => [id, [null, "skip"]]);
  change(`skipping ${count(ids.length, "image")}`, "skip", { images: ids }, marks).catch(complain);
}

/** Undoes this tab's last change, and returns the ids of its images. */
export function undo() {
  const step = history.pop();
  if (!step) return [];
  send("undo", step.sent).then(() => toast(`Undid ${step.words}.`), complain);
  announce();
  return step.ids;
}
