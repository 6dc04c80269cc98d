// The grid of images, with its cursor and selection. Only the rows in sight exist, so its length costs nothing.

import { pictureOf } from "./api.js";
import { element, fill, percent } from "./dom.js";
import { colourOf, guessOf, isSkipped, labelOf, store, testOf } from "./store.js";

const MIN_WIDTH = 148;
const GAP = 14;
const MARGIN = 20;
const CAPTION_HEIGHT = 36;
const SPARE_ROWS = 2;

export function tag(kind, label, ...more) {
  const properties = { className: `tag ${kind}`, "--colour": colourOf(label), title: label };
  return element("span", properties, element("bdi", {}, label), ...more);
}

export function guessTag({ label, probability, anomaly }) {
  if (label === null) return element("span", { className: "tag guess flagged" }, `⚠ Defect? ${anomaly.toFixed(1)}`);
  const isOnlyClass = store.state.model?.classes.length === 1;
  return tag("guess", label, element("small", {}, isOnlyClass ? "?" : `? ${percent(probability)}`));
}

/** Returns a person's label as a solid tag, and a guess as a dashed one. */
export function tagOf(id) {
  if (labelOf(id) !== null) return tag("own", labelOf(id));
  if (isSkipped(id)) return element("span", { className: "tag plain" }, "Skipped");
  return guessOf(id) ? guessTag(guessOf(id)) : element("span", { className: "tag plain" }, "No label");
}

export function thumbnail(id) {
  const missing = (words) => element("span", { className: "thumbnail missing" }, words);
  if (!store.byId.has(id)) return missing(store.state.waiting ? "Not read yet" : "Not in this folder");
  const image = element("img", { className: "thumbnail", src: pictureOf(id), alt: store.byId.get(id).name });
  image.onerror = () => image.replaceWith(missing("Cannot be shown"));
  return Object.assign(image, { draggable: false, decoding: "async", fetchPriority: "low" });
}

export class Grid {
  ids = [];
  cursor = 0;
  ticked = new Set();
  showsTests = false;
  #anchor = 0;
  #tiles = new Map();

  /** `onMove` is called when the cursor or the selection changes, and `onOpen` for the large view. */
  constructor(scroller, onMove, onOpen) {
    Object.assign(this, { scroller, onMove, onOpen, sheet: element("div", { className: "sheet-of-tiles" }) });
    scroller.append(this.sheet);
    scroller.addEventListener("scroll", () => this.draw(), { passive: true });
    new ResizeObserver(() => this.draw()).observe(scroller);
  }

  get current() {
    return this.ids[this.cursor];
  }

  /** The images that a command applies to: the ticked ones, or else the one under the cursor. */
  get chosen() {
    return this.ticked.size ? [...this.ticked] : this.ids.slice(this.cursor, this.cursor + 1);
  }

  show(ids) {
    this.ids = ids;
    this.ticked.clear();
    this.cursor = this.#anchor = this.scroller.scrollTop = 0;
  }

  moveTo(place, extending = false) {
    this.cursor = Math.max(0, Math.min(place, this.ids.length - 1));
    if (extending) this.tick(Math.min(this.#anchor, this.cursor), Math.max(this.#anchor, this.cursor) + 1);
    else this.#anchor = this.cursor;
    const { columns, height } = this.#layout();
    const top = Math.floor(this.cursor / columns) * (height + GAP);
    const least = top + 1.4 * height + GAP - this.scroller.clientHeight; // The next row peeps in.
    this.scroller.scrollTop = Math.min(top, Math.max(least, this.scroller.scrollTop));
    this.onMove();
  }

  tick(from, to) {
    this.ticked = new Set(this.ids.slice(from, to));
    this.onMove();
  }

  toggle(place) {
    if (!this.ticked.delete(this.ids[place])) this.ticked.add(this.ids[place]);
    this.moveTo(place);
  }

  /** Follows a key that moves the cursor, and returns whether it was one. */
  move({ key, shiftKey }) {
    const { columns, height } = this.#layout();
    const page = columns * Math.max(1, Math.floor(this.scroller.clientHeight / (height + GAP)));
    const steps = {
      ArrowLeft: -1,
      ArrowRight: 1,
      ArrowUp: -columns,
      ArrowDown: columns,
      PageUp: -page,
      PageDown: page,
    };
    const step = { ...steps, Home: -Infinity, End: Infinity }[key];
    if (step) this.moveTo(this.cursor + step, shiftKey);
    return Boolean(step);
  }

  draw() {
    const { columns, width, height } = this.#layout();
    const { scrollTop, clientHeight } = this.scroller;
    const first = columns * Math.max(0, Math.floor(scrollTop / (height + GAP)) - SPARE_ROWS);
    const end = columns * (Math.ceil((scrollTop + clientHeight) / (height + GAP)) + SPARE_ROWS);
    const inSight = new Set(clientHeight ? this.ids.slice(first, end) : []);
    this.sheet.style.height = `${Math.ceil(this.ids.length / columns) * (height + GAP) + GAP}px`;
    for (const [id, tile] of this.#tiles) {
      if (inSight.has(id) && tile.hasPicture === store.byId.has(id)) continue;
      tile.querySelector("img")?.removeAttribute("src"); // Which cancels its request.
      tile.remove();
      this.#tiles.delete(id);
    }
    [...inSight].forEach((id, offset) => {
      const [tile, place] = [this.#tiles.get(id) ?? this.#makeTile(id), first + offset];
      const [left, top] = [
        MARGIN + (place % columns) * (width + GAP),
        GAP / 2 + Math.floor(place / columns) * (height + GAP),
      ];
      Object.assign(tile.style, { left: `${left}px`, top: `${top}px`, width: `${width}px`, height: `${height}px` });
      this.#describe(tile, id, place);
      // A screen reader goes by the order in the document.
      if (this.sheet.children[offset] !== tile) this.sheet.insertBefore(tile, this.sheet.children[offset] ?? null);
    });
    this.scroller.setAttribute("aria-activedescendant", this.#tiles.get(this.current)?.id ?? "");
  }

  #layout() {
    const room = this.scroller.clientWidth - 2 * MARGIN + GAP;
    const columns = Math.max(2, Math.floor(room / (MIN_WIDTH + GAP)));
    const width = Math.max(1, Math.floor(room / columns - GAP));
    return { columns, width, height: width + CAPTION_HEIGHT };
  }

  #makeTile(id) {
    const tick = element("span", { className: "tick", title: "Select", "aria-hidden": true });
    const zoom = element("span", { className: "zoom", title: "Large view", "aria-hidden": true });
    const properties = { id: `tile-${id}`, className: "tile", role: "option", title: store.byId.get(id)?.name ?? "" };
    const tile = element(
      "div",
      properties,
      thumbnail(id),
      tick,
      zoom,
      element("div", { className: "test" }),
      element("div", { className: "caption" }),
    );
    tile.hasPicture = store.byId.has(id);
    tile.ondblclick = (event) => event.target !== tick && this.onOpen();
    tile.onclick = (event) => {
      const place = this.ids.indexOf(id);
      if (event.shiftKey) return this.moveTo(place, true);
      if ((event.ctrlKey || event.metaKey) && !this.ticked.size && place !== this.cursor) this.ticked.add(this.current);
      if (event.target !== zoom && (event.target === tick || event.ctrlKey || event.metaKey || this.ticked.size))
        return this.toggle(place);
      this.moveTo(place);
      if (event.target === zoom) this.onOpen();
    };
    this.#tiles.set(id, tile);
    return tile;
  }

  #describe(tile, id, place) {
    const [label, test] = [labelOf(id), this.showsTests && testOf(id)];
    tile.classList.toggle("current", place === this.cursor);
    tile.classList.toggle("labelled", label !== null);
    tile.classList.toggle("skipped", isSkipped(id));
    tile.style.setProperty("--colour", colourOf(label));
    tile.setAttribute("aria-selected", this.ticked.has(id));
    tile.setAttribute("aria-posinset", place + 1);
    tile.setAttribute("aria-setsize", this.ids.length);
    fill(tile.querySelector(".caption"), tagOf(id));
    fill(tile.querySelector(".test"), test && label !== null && test.label !== label && guessTag(test));
  }
}
