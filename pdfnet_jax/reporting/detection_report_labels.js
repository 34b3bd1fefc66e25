// The review's state: each scene's labels, their storage, and their conversion to GeoJSON.
//
// A label is {ring, rejected, className, source}, where a ring is [x, y] vertices in the scene's
// pixels. Labels are stored by image and matched to detections by geometry, so that the report of
// the next model shows the labels of the previous rounds.

const MATCH_IOU = 0.5;
const NEWTON_STEP_COUNT = 8;

function computeBounds(ring) {
  const xs = ring.map(([x]) => x), ys = ring.map(([, y]) => y);
  return [Math.min(...xs), Math.min(...ys), Math.max(...xs), Math.max(...ys)];
}

function computeCenter([left, top, right, bottom]) {
  return [(left + right) / 2, (top + bottom) / 2];
}

function computeArea([left, top, right, bottom]) {
  return Math.max(right - left, 0) * Math.max(bottom - top, 0);
}

function computeIou(first, second) {
  const intersection = computeArea(first.map((v, i) => (i < 2 ? Math.max : Math.min)(v, second[i])));
  return intersection / (computeArea(first) + computeArea(second) - intersection);
}

function containsPoint(ring, [x, y]) {
  const crossings = ring.filter(([x1, y1], index) => {
    const [x2, y2] = ring.at(index - 1);
    return y1 > y !== y2 > y && x < x1 + ((x2 - x1) * (y - y1)) / (y2 - y1);
  });
  return crossings.length % 2 === 1;
}

/** Return a map from detection to label, one to one: equal rings first, then by descending IoU. */
function matchLabels(detections, labels) {
  const detectionsByRing = new Map(detections.map(detection => [detection.ringKey, detection]));
  const pairs = labels.flatMap(label => {
    const equal = detectionsByRing.get(String(label.ring));
    if (equal) return [{label, detection: equal, iou: 2}];
    const bounds = computeBounds(label.ring);
    return detections
      .filter(detection => computeIou(bounds, detection.bounds) > MATCH_IOU)
      // The bounds of diagonal neighbors overlap too.
      .filter(detection => containsPoint(label.ring, computeCenter(detection.bounds)))
      .map(detection => ({label, detection, iou: computeIou(bounds, detection.bounds)}));
  });
  const matches = new Map(), matchedLabels = new Set();
  for (const {label, detection} of pairs.sort((a, b) => b.iou - a.iou)) {
    if (matches.has(detection) || matchedLabels.has(label)) continue;
    matches.set(detection, label);
    matchedLabels.add(label);
  }
  return matches;
}

/** Set `scene.labels`, and `scene.items`: each detection with its label, then the other labels. */
function setLabels(scene, labels) {
  const matches = matchLabels(scene.detections, labels), matchedLabels = new Set(matches.values());
  scene.labels = labels;
  scene.items = [
    ...scene.detections.map(detection => ({detection, label: matches.get(detection)})),
    ...labels.filter(label => !matchedLabels.has(label)).map(label => ({label})),
  ];
}

/** Return "accepted", "rejected", "unreviewed", or "filtered" if the score is under `threshold`. */
function getStatus({detection, label}, threshold) {
  if (label) return label.rejected ? "rejected" : "accepted";
  return detection.score >= threshold ? "unreviewed" : "filtered";
}

/** Return the number of items by status, without those that an overlapping scene counts. */
function countItems(scene, threshold) {
  const counts = {accepted: 0, rejected: 0, unreviewed: 0, filtered: 0};
  for (const item of scene.items) {
    if (!item.detection?.isDuplicate) counts[getStatus(item, threshold)] += 1;
  }
  return {...counts, total: counts.accepted + counts.unreviewed};
}

function readStorage(key) {
  try {
    return JSON.parse(localStorage.getItem(`pdfnet-jax:${key}`));
  } catch {
    return null; // Storage is disabled. The first write reports that.
  }
}

/** Store `value`, and return whether the browser allowed it. */
function writeStorage(key, value) {
  try {
    localStorage.setItem(`pdfnet-jax:${key}`, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

/** Convert a pixel to the layer's coordinates, by bilinear interpolation in `scene.grid`. */
function toMapPoint({grid, width, height}, [x, y]) {
  const cellCount = grid.length - 1;
  const [[column, u], [row, v]] = [x / width, y / height].map(fraction => {
    const index = Math.min(Math.max(Math.floor(fraction * cellCount), 0), cellCount - 1);
    return [index, fraction * cellCount - index];
  });
  const interpolate = (a, b, t) => a.map((value, axis) => value + t * (b[axis] - value));
  const [top, bottom] = [row, row + 1].map(r => interpolate(grid[r][column], grid[r][column + 1], u));
  return interpolate(top, bottom, v);
}

/** Invert `toMapPoint` with Newton's method. */
function toPixelPoint(scene, [mapX, mapY]) {
  let x = scene.width / 2, y = scene.height / 2;
  for (let step = 0; step < NEWTON_STEP_COUNT; step++) {
    const [origin, ...neighbors] = [[x, y], [x + 1, y], [x, y + 1]].map(p => toMapPoint(scene, p));
    const [[a, c], [b, d], [dx, dy]] =
      [...neighbors, [mapX, mapY]].map(([u, v]) => [u - origin[0], v - origin[1]]);
    x += (d * dx - b * dy) / (a * d - b * c);
    y += (a * dy - c * dx) / (a * d - b * c);
  }
  return roundPoint([x, y]);
}

function roundPoint(point, digitCount = 1) {
  return point.map(value => Number(value.toFixed(digitCount)));
}

function toGeoJson(scenes) {
  const features = scenes.flatMap(scene => scene.labels.map(({ring, rejected, className, source}) => {
    const points = ring.map(point => roundPoint(toMapPoint(scene, point), 9));
    return {
      type: "Feature",
      properties: {scene: scene.name, rejected, class: className, source},
      geometry: {type: "Polygon", coordinates: [[...points, points[0]]]},
    };
  }));
  return {type: "FeatureCollection", features};
}

/** Return the polygons of a FeatureCollection that belong to `scene`, as labels. */
function fromGeoJson(scene, {features}) {
  const sceneRing = [[0, 0], [scene.width, 0], [scene.width, scene.height], [0, scene.height]];
  return features
    .filter(({geometry, properties}) =>
      geometry?.type === "Polygon" && (properties?.scene ?? scene.name) === scene.name)
    .map(({geometry, properties}) => ({
      ring: geometry.coordinates[0].slice(0, -1).map(point => toPixelPoint(scene, point)),
      rejected: Boolean(properties?.rejected),
      className: properties?.class ?? undefined,
      source: properties?.source ?? "drawn",
    }))
    .filter(({ring}) => containsPoint(sceneRing, computeCenter(computeBounds(ring))));
}
