// Renders a heat map to a canvas that overlays its image, as generator/drawing/heatmaps.py does.
const FULL_EXTENT = [[0, 0], [1, 1]];
const CONTOUR_COLOUR = [255, 255, 255, 255];
const CROPPED_COLOUR = [0, 0, 0, 255];

/** For each pixel along `axis`: the four source cells and their bicubic weights. @type {(map: HeatMaps, axis: number, side: number) => {cell: number, weight: number}[][]} */
function computeBicubicTaps({ grid, extent }, axis, side) {
  return Array.from({ length: side }, (_, pixel) => {
    const position = (((pixel + 0.5) / side - extent[0][axis]) / extent[1][axis]) * grid[axis] - 0.5;
    return [-1, 0, 1, 2].map((offset) => {
      const cell = Math.floor(position) + offset;
      const distance = Math.abs(position - cell);
      const weight = distance < 1 ? (1.5 * distance - 2.5) * distance * distance + 1 : ((2.5 - 0.5 * distance) * distance - 4) * distance + 2;
      return { cell: Math.min(Math.max(cell, 0), grid[axis] - 1), weight };
    });
  });
}

/** @param {HeatMaps} map @param {number} rank */
function decodeLevels(map, rank) {
  const cells = map.grid[0] * map.grid[1];
  return Uint8Array.from(atob(map.levels).slice(rank * cells, (rank + 1) * cells), (byte) => byte.charCodeAt(0));
}

/** @type {(study: Study, map: HeatMaps, options: {rank?: number, ramp?: string, inputBox?: Box, side?: number, opacity?: number}) => HTMLCanvasElement} */
function renderHeatmap(study, map, { rank = 0, ramp = "fire", inputBox = FULL_EXTENT, side = 256, opacity = study.alpha }) {
  const [levels, stops, width] = [decodeLevels(map, rank), study.ramps[ramp], map.grid[1]];
  const colours = Array.from({ length: 256 }, (_, level) => {
    const position = Math.min(level / 255, 0.9999) * (stops.length - 1);
    const [low, high] = stops.slice(Math.floor(position));
    return low.map((value, channel) => value + (high[channel] - value) * (position % 1));
  });
  const interpolate = (taps, getValue) => taps.reduce((sum, { cell, weight }) => sum + weight * getValue(cell), 0);
  const columnTaps = computeBicubicTaps(map, 1, side);
  const resized = Uint8ClampedArray.from(computeBicubicTaps(map, 0, side).flatMap((rowTaps) => {
    const line = Array.from({ length: width }, (_, column) => interpolate(rowTaps, (row) => levels[row * width + column]));
    return columnTaps.map((taps) => interpolate(taps, (column) => line[column]));
  }));
  const isInsideCrop = (pixel, axis) => Math.abs((pixel + 0.5) / side - inputBox[0][axis] - inputBox[1][axis] / 2) <= inputBox[1][axis] / 2;
  const image = new ImageData(side, side);
  for (let index = 0; index < side * side; index++) {
    const [y, x] = [Math.floor(index / side), index % side];
    const crossesContour = (other) => resized[index] >= 128 !== resized[other] >= 128;
    const isContour = ramp === "fire" && x > 0 && y > 0 && (crossesContour(index - 1) || crossesContour(index - side));
    const colour = isContour ? CONTOUR_COLOUR : colours[resized[index]];
    image.data.set(isInsideCrop(y, 0) && isInsideCrop(x, 1) ? colour : CROPPED_COLOUR, 4 * index);
  }
  const canvas = h("canvas", { width: side, height: side, style: `opacity:${opacity}` });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}
