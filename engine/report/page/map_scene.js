// The geometry of the map's 3-D views, whose camera is orthographic.

const toVector = ({ x, y, z }) => [x, y, z];
const computeDotProduct = (one, other) => one[0] * other[0] + one[1] * other[1] + one[2] * other[2];

function computeUnitNormal(one, other) {
  const normal = [0, 1, 2].map((axis) => one[(axis + 1) % 3] * other[(axis + 2) % 3] - one[(axis + 2) % 3] * other[(axis + 1) % 3]);
  return normal.map((value) => value / (Math.hypot(...normal) || 1));
}

// Returns a function from a data point to its [x, y] in pixels and its height towards the camera.
// Plotly draws a box of the size `aspectratio`, in a frame that is two units high.
function createProjection({ camera, aspectratio, xaxis }, frame) {
  const centre = toVector(camera.center);
  const backward = toVector(camera.eye).map((value, axis) => value - centre[axis]);
  const right = computeUnitNormal(toVector(camera.up), backward);
  const up = computeUnitNormal(backward, right);
  const scales = toVector(aspectratio).map((size) => size / (xaxis.range[1] - xaxis.range[0]));
  return (point) => {
    const position = point.map((value, axis) => value * scales[axis] - centre[axis]);
    const [x, y, depth] = [right, up, backward].map((direction) => computeDotProduct(position, direction));
    return [(frame.width + x * frame.height) / 2, (frame.height - y * frame.height) / 2, depth];
  };
}

// Returns the `aspectratio` at which the box fills `frame`, times `zoom`.
function fitAspectRatio(scene, frame, zoom) {
  const project = createProjection(scene, frame);
  const corners = scene.xaxis.range.flatMap((x) => scene.xaxis.range.flatMap((y) => scene.xaxis.range.map((z) => project([x, y, z]))));
  const extents = [frame.width, frame.height].map((size, axis) => Math.max(...corners.map((corner) => Math.abs((2 * corner[axis]) / size - 1))));
  const factor = (0.96 * zoom) / Math.max(...extents);
  return Object.fromEntries(Object.entries(scene.aspectratio).map(([axis, size]) => [axis, size * factor]));
}

// Returns the layout that draws the box's three far walls and its axis titles on 2-D axes in pixels.
function flattenScene(scene, frame) {
  const project = createProjection(scene, frame);
  const limit = scene.xaxis.range[1];
  const shapes = toVector(scene.camera.eye).map((eye, axis) => {
    const corners = [[-1, -1], [-1, 1], [1, 1], [1, -1]].map((corner) => {
      const point = [...corner.slice(0, axis), eye > 0 ? -1 : 1, ...corner.slice(axis)];
      return project(point.map((value) => value * limit)).slice(0, 2).join(",");
    });
    const line = { color: scene.xaxis.gridcolor, width: 1 };
    return { type: "path", path: `M${corners.join("L")}Z`, layer: "below", fillcolor: scene.xaxis.backgroundcolor, line };
  });
  const annotations = scene.annotations.map(({ x, y, z, ...annotation }) => {
    const [left, top] = project([x, y, z]);
    return { ...annotation, x: left, y: top };
  });
  return { shapes, annotations, xaxis: { visible: false, range: [0, frame.width] }, yaxis: { visible: false, range: [frame.height, 0] } };
}
