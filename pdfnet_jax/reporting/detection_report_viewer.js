// The Leaflet viewer: a scene's image, its polygons, the scale bar and the drawing tools.

const COLORS = {accepted: "#00e676", rejected: "#ff3d00", unreviewed: "#ffd600"};
const MAX_SCALE_BAR_WIDTH = 140;
const MIN_BOX_SIZE = 1; // In the scene's pixels. A smaller box is a stray click.
const CONTEXT_RATIO = 8; // The view's size over that of the selected object.

const toLatLng = ([x, y]) => L.latLng(-y, x);
const toLatLngBounds = ([left, top, right, bottom]) =>
  L.latLngBounds(toLatLng([left, top]), toLatLng([right, bottom]));

/** Return the corners of the box along `start` to `end`, whose long edge passes through `point`. */
function buildOrientedBox([x1, y1], [x2, y2], [x, y]) {
  const length = Math.hypot(x2 - x1, y2 - y1), normal = [(y1 - y2) / length, (x2 - x1) / length];
  const [dx, dy] = normal.map(value => value * ((x - x1) * normal[0] + (y - y1) * normal[1]));
  return [[x1 + dx, y1 + dy], [x2 + dx, y2 + dy], [x2 - dx, y2 - dy], [x1 - dx, y1 - dy]];
}

class Viewer {
  #map; #scene; #onDraw; #onSelect;
  #scaleBar = L.DomUtil.create("div", "scale-bar");
  #images = L.layerGroup();
  #polygons = L.layerGroup();
  #polygonsBySource = new Map(); // A source is a label, or a detection that has none.
  #preview = L.polygon([], {color: "white", weight: 2, fill: false, interactive: false});
  #highlight = L.polygon([], {color: "#00b0ff", weight: 9, fill: false, interactive: false});
  #anchors = []; // The fixed points of the box that is being drawn.
  tool = null; // "box", "oriented", or null to pan and select.

  constructor(container, {onDraw, onSelect}) {
    [this.#onDraw, this.#onSelect] = [onDraw, onSelect];
    this.#map = L.map(container, {
      crs: L.CRS.Simple, minZoom: -10, maxZoom: 4, zoomSnap: 0.25, zoomAnimation: false,
      attributionControl: false, doubleClickZoom: false, renderer: L.canvas({tolerance: 3}),
    }).setView([0, 0], 0);
    this.#map.createPane("images").style.zIndex = 200;
    for (const layer of [this.#images, this.#polygons, this.#highlight, this.#preview]) {
      layer.addTo(this.#map);
    }
    Object.assign(L.control({position: "bottomleft"}), {onAdd: () => this.#scaleBar}).addTo(this.#map);
    this.#map.on("zoomend", () => this.#updateScaleBar());
    container.addEventListener("pointerdown", event => this.#startDrawing(event));
    addEventListener("pointermove", event => this.#updatePreview(event));
    addEventListener("pointerup", event => this.#finishDrawing(event));
  }

  showScene(scene) {
    this.#scene = scene;
    this.#images.clearLayers();
    for (const {bounds, url} of scene.tiles) {
      L.imageOverlay(url, toLatLngBounds(bounds), {pane: "images"}).addTo(this.#images);
    }
    this.setTool(null);
    this.fitScene();
    this.#updateScaleBar();
  }

  fitScene() {
    const {width, height} = this.#scene;
    this.#map.fitBounds(toLatLngBounds([0, 0, width, height]), {animate: false});
  }

  /** Draw `items` in the color of `getItemStatus(item)`, and remove all other polygons. */
  showItems(items, getItemStatus) {
    const previous = this.#polygonsBySource;
    this.#polygonsBySource = new Map(items.map(item => {
      const source = item.label ?? item.detection;
      const polygon = previous.get(source) ?? L.polygon(source.ring.map(toLatLng), {
        color: COLORS[getItemStatus(item)], weight: 2, fillOpacity: 0.05, smoothFactor: 0.3,
        dashArray: item.detection?.isDuplicate ? "4 4" : null,
      }).on("click", () => this.tool || this.#onSelect(source)).addTo(this.#polygons);
      previous.delete(source);
      return [source, polygon];
    }));
    for (const polygon of previous.values()) this.#polygons.removeLayer(polygon);
  }

  /** Draw a halo behind `ring`, or none if it is undefined. */
  highlightRing(ring = []) {
    this.#highlight.setLatLngs(ring.map(toLatLng));
  }

  zoomToRing(ring) {
    const bounds = toLatLngBounds(computeBounds(ring)).pad((CONTEXT_RATIO - 1) / 2);
    this.#map.fitBounds(bounds, {animate: false, maxZoom: 2.5});
  }

  isInView(bounds) {
    return this.#map.getBounds().contains(toLatLng(computeCenter(bounds)));
  }

  setTool(tool) {
    this.tool = tool;
    this.#anchors = [];
    this.#preview.setLatLngs([]);
    this.#map.dragging[tool ? "disable" : "enable"]();
    this.#map.getContainer().classList.toggle("drawing", Boolean(tool));
  }

  #toPixel(event) {
    const {lat, lng} = this.#map.mouseEventToLatLng(event), {width, height} = this.#scene;
    return [Math.min(Math.max(lng, 0), width), Math.min(Math.max(-lat, 0), height)];
  }

  #buildRing(point) {
    if (this.#anchors.length === 2) return buildOrientedBox(...this.#anchors, point);
    const [start] = this.#anchors;
    return this.tool === "box"
      ? [start, [point[0], start[1]], point, [start[0], point[1]]]
      : [start, point];
  }

  #startDrawing(event) {
    const isOnImage = event.button === 0 && !event.target.closest(".leaflet-control");
    if (this.tool && isOnImage && !this.#anchors.length) this.#anchors = [this.#toPixel(event)];
  }

  #updatePreview(event) {
    if (!this.#anchors.length) return;
    this.#preview.setLatLngs(this.#buildRing(this.#toPixel(event)).map(toLatLng));
  }

  #finishDrawing(event) {
    if (!this.#anchors.length) return;
    const point = this.#toPixel(event), ring = this.#buildRing(point);
    const isLargeEnough = ring.every(([x, y], index) =>
      Math.hypot(x - ring.at(index - 1)[0], y - ring.at(index - 1)[1]) >= MIN_BOX_SIZE);
    if (isLargeEnough && ring.length === 2) {
      this.#anchors.push(point);
      return;
    }
    this.setTool(this.tool);
    if (isLargeEnough) this.#onDraw(ring.map(corner => roundPoint(corner)));
  }

  #updateScaleBar() {
    const {gsd} = this.#scene, unitsPerScreenPixel = (gsd ?? 1) / 2 ** this.#map.getZoom();
    const maxLength = MAX_SCALE_BAR_WIDTH * unitsPerScreenPixel;
    const magnitude = 10 ** Math.floor(Math.log10(maxLength));
    const length = magnitude * [5, 2, 1].find(factor => factor * magnitude <= maxLength);
    this.#scaleBar.style.width = `${length / unitsPerScreenPixel}px`;
    this.#scaleBar.textContent = `${length.toLocaleString("en")} ${gsd ? "m" : "px"}`;
  }
}
