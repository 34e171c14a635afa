// Places each group's name on the cell map, in pixels from the top left corner of its frame.

const LABEL_HEIGHT = 17;
const LABEL_GAPS = [6, 18, 34, 56, 85, 120, 170, 240];
const LABEL_DIRECTIONS = Array.from({ length: 12 }, (_, index) => [Math.sin((index * Math.PI) / 6), -Math.cos((index * Math.PI) / 6)]);
const MAX_ANCHOR_CANDIDATES = 60;
const OCCUPANCY_CELL_SIZE = 8;

// Returns one of `cells`, in their densest part. `points` has every cell's position.
function findAnchor(cells, points) {
  const stride = Math.ceil(cells.length / MAX_ANCHOR_CANDIDATES);
  const candidates = cells.filter((_, position) => position % stride === 0);
  const radii = candidates.map((index) => {
    const distances = candidates.map((other) => Math.hypot(points[index][0] - points[other][0], points[index][1] - points[other][1]));
    return distances.sort((one, other) => one - other)[Math.floor(distances.length * 0.45)];
  });
  return candidates[radii.indexOf(Math.min(...radii))];
}

function isOverlapping(one, other) {
  return Math.abs(one.x - other.x) < (one.width + other.width) / 2 && Math.abs(one.y - other.y) < (one.height + other.height) / 2;
}

// Returns a function that gives the fraction of a box that covers any of `points`.
function createCoverageMeter(points) {
  const getKey = (x, y) => Math.floor(x / OCCUPANCY_CELL_SIZE) * 4096 + Math.floor(y / OCCUPANCY_CELL_SIZE);
  const occupied = new Set(points.map(([x, y]) => getKey(x, y)));
  return ({ x, y, width }) => {
    let count = 0;
    for (let offset = -width / 2; offset < width / 2; offset += OCCUPANCY_CELL_SIZE) {
      count += occupied.has(getKey(x + offset, y - 4)) + occupied.has(getKey(x + offset, y + 4));
    }
    return (count * OCCUPANCY_CELL_SIZE) / (2 * width);
  };
}

// `labels`, in order of priority, have a `width` and an `anchor` point. Returns the centre of each, near its
// anchor and clear of other labels and anchors, or null if the frame has no room left.
function placeLabels(labels, points, frame) {
  const measureCoverage = createCoverageMeter(points);
  const anchors = labels.map(({ anchor: [x, y] }) => ({ x, y, width: 10, height: 10 }));
  const placed = [];
  const clamp = (value, size, limit) => Math.max(size / 2, Math.min(value, limit - size / 2));
  return labels.map(({ width, anchor: [anchorX, anchorY] }) => {
    let best = null;
    for (const gap of LABEL_GAPS) {
      if (best?.cost <= gap) break;
      for (const [dx, dy] of LABEL_DIRECTIONS) {
        const x = clamp(anchorX + dx * (gap + width / 2), width, frame.width);
        const y = clamp(anchorY + dy * (gap + LABEL_HEIGHT / 2), LABEL_HEIGHT, frame.height);
        const box = { x, y, width, height: LABEL_HEIGHT };
        if (placed.some((other) => isOverlapping(box, other))) continue;
        box.cost = gap + 4 * Math.abs(dx) + 45 * measureCoverage(box) + 100 * anchors.filter((other) => isOverlapping(box, other)).length;
        if (!best || box.cost < best.cost) best = box;
      }
    }
    if (best) placed.push(best);
    return best;
  });
}
