// A layer's grids of concepts and filters, with sorting, search and routes to their detail views.

views.layer = (study, page) => {
  const filters = study.layers[Number(page.layer)];
  const layers = filters.sibling === null ? [filters] : [study.layers[filters.sibling], filters];
  const inactiveLabel = filters.silenceIsProof ? "dead" : "silent";
  /** @type {(layer: Layer) => Promise<FilterCard[]>} */
  const loadCards = async (layer) => getRows(await loadData(`layer-${layer.slug}`));
  const getClassName = (card) => study.names[card.group] ?? "";

  /** @type {Record<string, {key: (card: FilterCard) => any, figure?: (card: FilterCard) => string, meaning?: string}>} */
  const sortOrders = {
    "patch coherence": {
      key: (card) => -card.clarity,
      figure: (card) => `coherence ${card.clarity.toFixed(2)}`,
      meaning: "Patch coherence is the similarity of the top patches, up to 1: in pixels or, for a large receptive field, in their images' pooled features.",
    },
    number: { key: (card) => card.index },
    strength: { key: (card) => -card.strength, figure: (card) => `max ${formatNumber(card.strength)}`, meaning: "Strength is the maximum activation in any image." },
    "firing rate": { key: (card) => -card.rate, figure: (card) => `firing rate ${formatPercent(card.rate)}`, meaning: "The firing rate is the fraction of sampled positions with a positive activation." },
    ...(filters.classesTell && {
      purity: { key: (card) => -card.purity, figure: (card) => `purity ${formatPercent(card.purity)}`, meaning: "Purity is the fraction of a full mosaic that its most frequent class fills." },
      class: { key: (card) => getClassName(card), figure: getClassName, meaning: "The main class is the most frequent among the patches." },
    }),
  };
  /** @type {Record<string, {has: (card: FilterCard) => boolean, meaning?: string}>} */
  const subsets = {
    all: { has: () => true },
    live: { has: (card) => !card.silent && !card.border, meaning: "These activate, and not mainly on the image border." },
    [inactiveLabel]: { has: (card) => card.silent, meaning: "These were inactive or constant on every image." },
    border: { has: (card) => card.border, meaning: "These have their maximum on the image border far more often than expected by chance." },
    "rarely firing": { has: (card) => card.rate < 0.05, meaning: "These are active at under 5% of sampled positions." },
    ...(filters.classesTell && { pure: { has: (card) => card.purity >= 0.75, meaning: "One class fills three quarters of these mosaics." } }),
  };
  const getSortOrder = () => sortOrders[getUrlState().sort ?? ""] ?? sortOrders["patch coherence"];

  /** For each filter: its note, and the class and file name of each top patch. @type {(layer: Layer) => Promise<string[][]>} */
  async function loadSearchTexts(layer) {
    /** @type {{image?: number[], group: number[]}[]} */
    const patches = await loadData(`layer-${layer.slug}-sources`);
    const files = study.imageSheets ? (await loadData("images")).table.name : [];
    return patches.map(({ image, group }, index) => [getNote(layer, index)?.textContent ?? "",
      ...group.map((classIndex, rank) => `${study.names[classIndex] ?? ""} ${files[image?.[rank] ?? -1] ?? ""}`)]);
  }

  /** With a search query, sorts by the number of matching patches first. @param {Layer} layer */
  async function loadSortedCards(layer) {
    const { show, group, find } = getUrlState();
    const [{ key }, matches] = [getSortOrder(), createMatcher(find)];
    const hits = find ? (await loadSearchTexts(layer)).map((texts) => texts.filter(matches).length) : undefined;
    return (await loadCards(layer)).map((card) => ({ ...card, hits: hits?.[card.index] }))
      .filter((card) => subsets[show ?? "all"]?.has(card) && [undefined, String(card.group)].includes(group) && card.hits !== 0)
      .sort((a, b) => compareValues(b.hits, a.hits) || compareValues(key(a), key(b)) || b.purity - a.purity);
  }

  /** @type {(layer: Layer, card: FilterCard & {hits?: number}) => Child} */
  function renderCard(layer, card) {
    const topClassCount = Math.round(card.purity * Math.min(study.top, study.scanned));
    const captions = [
      card.hits ? formatCount(card.hits, "match", "matches") : getSortOrder().figure?.(card),
      layer.classesTell && topClassCount > 1 && 2 * topClassCount >= card.patches && `${topClassCount} of ${card.patches} patches: ${getClassName(card)}`,
      card.silent ? inactiveLabel : card.patches < Math.min(study.top, study.scanned) && `active on only ${card.patches}`,
      card.border && "border",
    ];
    return h("a.card", { href: buildUrlWith({ [layer.noun]: card.index }), "data-item": `${layer.noun} ${card.index}` },
      renderMosaic(layer, card.index),
      h("span.caption", {}, h("b", {}, String(card.index)), captions.filter(Boolean).map((text) => ` · ${text}`)));
  }

  async function renderGrids() {
    const requestedUrl = location.href;
    const grids = await Promise.all(layers.map(async (layer) => {
      const visible = await loadSortedCards(layer);
      return [
        layers.length > 1 && h("h2", {}, layer === filters ? "Filters" : "Concepts"),
        layer !== filters && h("p.hint", {}, "A filter is often polysemantic: it responds to several unrelated features. A concept is a combination of filters that recurs in these images, and more often stands for one feature."),
        h("p.caption", { role: "status" }, `${visible.length} of ${formatCount(layer.sheets.top.count, layer.noun)}`),
        h(`div.sheet.${layer.noun}s`, {}, visible.map((card) => renderCard(layer, card))),
      ];
    }));
    if (location.href !== requestedUrl) return;
    setChildren(queryElement("#results"), h("p.hint", {}, getSortOrder().meaning, " ", subsets[getUrlState().show ?? ""]?.meaning), grids);
  }

  async function renderOverview() {
    /** @type {(entries: object) => [string, string][]} */
    const getOptions = (entries) => Object.keys(entries).map((name, index) => [index ? name : "", name]);
    const groups = [...new Set((await loadCards(filters)).map((card) => card.group))].filter((group) => group >= 0);
    setChildren(queryElement("#controls"),
      renderSearchBox(study.imageSheets ? "Class, file or note" : "Class or note", "find", renderGrids),
      renderSelect("Sort by", "sort", getOptions(sortOrders), renderGrids),
      renderSelect("Show", "show", getOptions(subsets), renderGrids),
      filters.classesTell && renderSelect("Main class", "group", getClassOptions(study, groups), renderGrids));
    await renderGrids();
  }

  return startRouter({
    overviewLabel: layers.length > 1 ? "Whole layer" : "All filters",
    renderOverview,
    kinds: Object.fromEntries(layers.map((layer) => [layer.noun, {
      hasItem: (name) => /^\d+$/.test(name) && Number(name) < layer.sheets.top.count,
      listItems: async () => (await loadSortedCards(layer)).map((card) => String(card.index)),
      getTitle: (name) => `${layer === filters ? "Filter" : "Concept"} ${name}`,
      renderItem: async (name) => {
        const [shard, row] = [Math.floor(Number(name) / study.filtersAFile), Number(name) % study.filtersAFile];
        return renderFilterView(study, layer, Number(name), getRow(await loadData(`layer-${layer.slug}-${shard}`), row));
      },
    }])),
  });
};
