// The page's controls: keyboard commands, live counts, the gallery and the download.

const HINTS = {
  null: "Drag to pan, scroll to zoom, and click a polygon to select it. N starts at the lowest score.",
  box: "Drag from corner to corner. Arrow keys pan, and Esc ends drawing.",
  oriented: "Drag from end to end of the object, then click on its side. Esc ends drawing.",
};

const getElement = id => document.getElementById(id);
const {key: pageKey, scenes} = JSON.parse(getElement("data").textContent);
const [sceneSelect, thresholdInput, classInput, gallery] =
  ["scene", "threshold", "class", "gallery"].map(getElement);
const cards = [...gallery.children].map((card, index) =>
  ({card, keys: [-index, ...JSON.parse(card.dataset.keys)]}));
const undoStack = [];
let scene, selected; // `selected` is a detection, or a label that has none.

const viewer = new Viewer(getElement("viewer"), {
  onDraw(ring) {
    selected = {ring, rejected: false, className: getClassName(), source: "drawn"};
    saveLabels([[scene, [...scene.labels, selected]]]);
  },
  onSelect(source) {
    selected = source;
    render();
  },
});

const getClassName = () => classInput.value.trim() || undefined;
const getItemStatus = item => getStatus(item, thresholdInput.valueAsNumber);
const getRing = ({detection, label}) => (label ?? detection).ring;
const getSelectedItem = () =>
  selected && scene.items.find(({detection, label}) => selected === detection || selected === label);
const formatCount = count => count.toLocaleString("en");
const showMessage = text => (getElement("message").textContent = text);

/** Apply pairs of a scene and its new labels, as one step that can be undone. */
function saveLabels(changes, {isUndo = false} = {}) {
  if (!isUndo) undoStack.push(changes.map(([target]) => [target, target.labels]));
  for (const [target, labels] of changes) setLabels(target, labels);
  const isSaved = changes.every(([target, labels]) => writeStorage(target.key, labels));
  if (!isSaved) {
    showMessage("The browser's storage is full or disabled. Download the labels before you leave.");
    onbeforeunload = event => event.preventDefault();
  }
  render();
}

/** Give `items` a label with `properties`, and keep the other properties of an existing label. */
function updateLabels(items, properties) {
  const replaced = new Set(items.map(({label}) => label));
  const labels = items.map(({detection, label}) => ({
    ...(label ?? {ring: detection.ring, rejected: false, source: "detected"}),
    className: label?.className ?? detection?.className ?? getClassName(),
    ...properties,
  }));
  selected = labels[items.indexOf(getSelectedItem())] ?? selected;
  saveLabels([[scene, [...scene.labels.filter(label => !replaced.has(label)), ...labels]]]);
}

/** Select the adjacent item by ascending score that satisfies `isEligible`, cyclically. */
function selectAdjacent(step, isEligible = item => getItemStatus(item) !== "filtered") {
  const items = scene.items.toSorted((a, b) => (a.detection?.score ?? 2) - (b.detection?.score ?? 2));
  if (step < 0) items.reverse();
  const start = items.indexOf(getSelectedItem()) + 1;
  const item = [...items.slice(start), ...items.slice(0, start)].find(isEligible);
  if (!item) return;
  selected = item.detection ?? item.label;
  viewer.zoomToRing(getRing(item));
}

function reviewSelected(rejected) {
  const item = getSelectedItem();
  if (!item) return;
  updateLabels([item], {rejected});
  selectAdjacent(1, other => getItemStatus(other) === "unreviewed");
}

function removeSelectedLabel() {
  const {detection, label} = getSelectedItem() ?? {};
  if (!label) return;
  selected = detection;
  saveLabels([[scene, scene.labels.filter(other => other !== label)]]);
}

function acceptAllInView() {
  const isEligible = item =>
    getItemStatus(item) === "unreviewed" && viewer.isInView(item.detection.bounds);
  updateLabels(scene.items.filter(isEligible), {rejected: false});
}

function undoChange() {
  const changes = undoStack.pop();
  if (!changes) return;
  if (!changes.some(([target]) => target === scene)) showScene(changes[0][0]);
  saveLabels(changes, {isUndo: true});
}

const toggleTool = tool => viewer.setTool(viewer.tool === tool ? null : tool);
let arePolygonsHidden = false;
const COMMANDS = {
  n: () => selectAdjacent(1),
  p: () => selectAdjacent(-1),
  a: () => reviewSelected(false),
  r: () => reviewSelected(true),
  v: acceptAllInView,
  x: removeSelectedLabel,
  delete: removeSelectedLabel,
  c: () => getSelectedItem() && updateLabels([getSelectedItem()], {className: getClassName()}),
  b: () => toggleTool("box"),
  o: () => toggleTool("oriented"),
  escape: () => viewer.setTool(null),
  h: () => (arePolygonsHidden = !arePolygonsHidden),
  f: () => viewer.fitScene(),
  z: undoChange,
};

function runCommand(key) {
  COMMANDS[key]();
  getElement("viewer").focus({preventScroll: true}); // Leaflet then handles the arrow keys.
  render();
}

function showScene(target) {
  [scene, selected] = [target, undefined];
  sceneSelect.value = scenes.indexOf(scene);
  viewer.showScene(scene);
}

function formatSelection(item) {
  if (!item) return "";
  const {detection, label} = item;
  return [
    detection ? `${detection.id}, score ${detection.score.toFixed(3)}` : "No detection",
    (label ?? detection).className,
    getItemStatus(item),
    detection?.isDuplicate && "counted in another scene",
  ].filter(Boolean).join(", ");
}

function render() {
  const threshold = thresholdInput.valueAsNumber, item = getSelectedItem();
  const counts = scenes.map(target => countItems(target, threshold));
  const sceneCounts = counts[scenes.indexOf(scene)];
  const texts = {
    count: formatCount(sceneCounts.total),
    total: formatCount(counts.reduce((sum, {total}) => sum + total, 0)),
    "threshold-value": threshold.toFixed(3),
    selection: formatSelection(item),
    hint: HINTS[viewer.tool],
  };
  for (const status in COLORS) texts[`${status}-count`] = formatCount(sceneCounts[status]);
  counts.forEach(({total}, index) => (texts[`reviewed-${index}`] = formatCount(total)));
  for (const [id, text] of Object.entries(texts)) getElement(id).textContent = text;
  const pressed = {b: viewer.tool === "box", o: viewer.tool === "oriented", h: arePolygonsHidden};
  for (const key in pressed) document.querySelector(`[data-key=${key}]`).ariaPressed = pressed[key];

  const visibleItems = scene.items.filter(other => getItemStatus(other) !== "filtered");
  viewer.showItems(arePolygonsHidden ? [] : visibleItems, getItemStatus);
  viewer.highlightRing(item && !arePolygonsHidden ? getRing(item) : undefined);
  for (const {card} of cards) {
    const status = getItemStatus(scenes[card.dataset.scene].items[card.dataset.row]);
    if (card.className === status) continue;
    Object.assign(card, {className: status, hidden: status === "filtered"});
  }
  writeStorage(pageKey, {threshold, sceneIndex: scenes.indexOf(scene)});
}

function downloadLabels() {
  const blob = new Blob([JSON.stringify(toGeoJson(scenes))], {type: "application/geo+json"});
  const href = URL.createObjectURL(blob);
  Object.assign(document.createElement("a"), {href, download: "labels.geojson"}).click();
}

/** Add the labels of a GeoJSON file. Each replaces an existing label of the same object. */
async function loadLabels(file) {
  try {
    const collection = JSON.parse(await file.text());
    const loaded = scenes.map(target => fromGeoJson(target, collection));
    showMessage(`${file.name}: loaded ${loaded.flat().length} of ${collection.features.length} labels.`);
    saveLabels(scenes.map((target, index) => {
      const existing = target.labels.map(label => toDetection({ring: label.ring, label}));
      const replaced = matchLabels(existing, loaded[index]);
      const kept = existing.filter(entry => !replaced.has(entry)).map(({label}) => label);
      return [target, [...kept, ...loaded[index]]];
    }));
  } catch (error) {
    showMessage(`${file.name}: expected a GeoJSON FeatureCollection: ${error.message}`);
  }
}

function toDetection(properties) {
  return {...properties, bounds: computeBounds(properties.ring), ringKey: String(properties.ring)};
}

function restoreLabels() {
  for (const target of scenes) setLabels(target, readStorage(target.key) ?? []);
}

function sortGallery() {
  const column = getElement("order").selectedIndex, sign = getElement("reverse").checked ? -1 : 1;
  cards.sort((a, b) => sign * (b.keys[column] - a.keys[column]));
  gallery.append(...cards.map(({card}) => card));
}

function showCard(card) {
  const target = scenes[card.dataset.scene];
  if (!target.tiles.length) return;
  if (target !== scene) showScene(target);
  selected = scene.detections[card.dataset.row];
  viewer.zoomToRing(selected.ring);
  scrollTo(0, 0);
  render();
}

addEventListener("keydown", event => {
  const key = event.key.toLowerCase();
  const isShortcut = event.altKey || ((event.ctrlKey || event.metaKey) && key !== "z");
  if (event.target === classInput) {
    if (key === "enter" || key === "escape") classInput.blur();
  } else if (Object.hasOwn(COMMANDS, key) && !isShortcut) {
    event.preventDefault();
    runCommand(key);
  }
});
addEventListener("storage", ({key}) => { // Another tab has changed the labels.
  if (!scenes.some(target => key?.endsWith(target.key))) return;
  undoStack.length = 0;
  restoreLabels();
  render();
});
for (const button of document.querySelectorAll("[data-key]")) {
  button.onclick = () => runCommand(button.dataset.key);
}
for (const {card} of cards) card.onclick = () => showCard(card);
sceneSelect.onchange = () => {
  showScene(scenes[sceneSelect.value]);
  render();
};
thresholdInput.oninput = render;
getElement("order").onchange = getElement("reverse").onchange = sortGallery;
getElement("download").onclick = downloadLabels;
getElement("clear").onclick = () =>
  confirm(`Remove all ${scene.labels.length} labels of ${scene.name}?`) && saveLabels([[scene, []]]);
getElement("load").onclick = () => getElement("file").click();
getElement("file").onchange = async ({target}) => {
  await loadLabels(target.files[0]);
  target.value = "";
};

for (const [index, target] of scenes.entries()) {
  target.detections = target.detections.map(toDetection);
  if (target.tiles.length) sceneSelect.add(new Option(target.name, index));
}
restoreLabels();
const detections = scenes.flatMap(target => target.detections);
const labeled = [...detections, ...scenes.flatMap(target => target.labels)];
const classNames = new Set(labeled.map(({className}) => className).filter(Boolean));
getElement("classes").append(...[...classNames].map(name => new Option(name)));
const minScore = detections.reduce((min, {score}) => Math.min(min, score), 0.99);
const savedView = readStorage(pageKey);
thresholdInput.min = Math.floor(minScore * 100) / 100;
thresholdInput.value = savedView?.threshold ?? thresholdInput.min;
showScene(scenes[savedView?.sceneIndex ?? sceneSelect.value]);
render();
