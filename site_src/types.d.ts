// The data that generator/publish/views/ writes. Pairs are [row, column].
type Pair = number[];
/** [corner, size], as fractions of an image's sides. */
type Box = Pair[];
type Child = Node | string | false | 0 | null | undefined | Child[];
/** A table, stored by column. */
type Columns<Row> = { [Name in keyof Row]: Row[Name][] };
/** The URL's parameters. */
type State = Record<string, string | undefined>;

interface Route {
  overviewLabel: string;
  pageSize?: number;
  renderOverview: () => unknown;
  kinds: Record<string, {
    hasItem: (name: string) => boolean;
    listItems: () => string[] | Promise<string[]>;
    getTitle: (name: string) => string;
    renderItem: (name: string) => Promise<Child>;
  }>;
}

interface Sheets { stem: string; suffix: string; count: number; rows: number; columns: number; folder: string; share: number; order: number[] }
interface FilterRef { layer: number | null; filter: number }
interface Link extends FilterRef { layer: number; value: number }

interface Comparison { studies: { slug: string }[]; groups: Record<string, number[]> }

interface Study {
  slug: string;
  shape: number[];
  names: string[];
  targets: number;
  hasClasses: boolean;
  top: number;
  alpha: number;
  method: string;
  trustedMethod: string | null;
  isTested: boolean;
  quantiles: number[];
  scanned: number;
  imageSheets: Sheets | null;
  filtersAFile: number;
  imagesAShard: number;
  layers: Layer[];
  heatmapLayers: HeatmapLayer[];
  photos: { name: string; image: number | null }[];
  hasOwnPhotos: boolean;
  methods: Record<string, { label: string; ramp: string }>;
  ramps: Record<string, number[][]>;
}

/** A layer's filters, or its concepts: `sibling` is the index of the other in `Study.layers`. */
interface Layer {
  name: string;
  slug: string;
  noun: "filter" | "concept";
  sibling: number | null;
  surround: { side: number; step: Pair } | false;
  field: Pair;
  patch: Pair;
  style: string;
  sheets: Record<string, Sheets>;
  cropsImages: boolean;
  silenceIsProof: boolean;
  classesTell: boolean;
  circuitPatches: number | null;
  kernel: { size: Pair; sheets: Sheets } | false;
}

interface HeatmapLayer { name: string; extent: Box; branches: { filters: number; layer: number | null }[] }

/** A --patches-only site has no `image`, `picture` or `corner`. An empty rank's value is null. */
interface PatchFacts { value: number; group: number; image: number; picture: number; corner: Pair; centre?: Pair; surround: number }
type Patch = PatchFacts & { index: number };

interface Filter {
  top: Columns<PatchFacts>;
  weaker: Columns<PatchFacts> | null;
  histogram: { start: number; width: number; counts: number[] };
  imageRate: number;
  firingRate: number;
  silent: boolean;
  border: boolean;
  profileGroups: number[];
  profileMeans: number[];
  similar: number[];
  correlations: number[];
  synthesised: number | null;
  inputs: Link[];
  feeds: Link[];
  photos: number[];
}

interface FilterCard {
  index: number;
  clarity: number;
  strength: number;
  purity: number;
  rate: number;
  group: number;
  patches: number;
  silent: boolean;
  border: boolean;
}

interface Confusion { label: number; answer: number; count: number }

interface Classes {
  classes: Columns<{ group: number; images: number; answers: number; judged: number; hits: number }>;
  confusions: Columns<Confusion>;
  reliance: { layer: number; answers: number[]; concepts: number[][]; shares: number[][] }[];
  /** The classes that have images, in the order of each `selective` table's rows. */
  filled: number[];
  selective: { layer: number; filters: number[][]; scores: number[][] }[];
}

/** `picture` is an index into the thumbnail sprite sheets, or -1. A regression has `truth` and `error`. */
interface ImageFacts { name: string; label: number; answer: number; score: number; picture: number; truth?: (number | null)[]; error?: number | null }
type Prediction = Omit<ImageFacts, "name" | "picture">;
type ImageRow = ImageFacts & { index: number };
interface ImageDetails extends ImageFacts { targets: number[]; scores: number[]; filters: number[]; shares: number[]; alike: number[] }
/** `packed` is indexed by concept layer, then by thumbnail. */
interface ConceptPositions { side: number; width: number; packed: string[][] }
interface ImageGroup { key: string; title: string; images: number[] }

/** One map for each target, as base64 levels from 0 to 255. */
interface HeatMaps { grid: Pair; extent: Box; scales: number[]; levels: string }

interface Photo {
  inputBox: Box;
  label: number;
  targets: number[];
  scores: number[];
  layers: {
    maps: Record<string, HeatMaps>;
    contributors: { filter: number; share: number; map: HeatMaps }[][];
    strongest: number[][][];
    strongestValues: number[][][];
  }[];
}
