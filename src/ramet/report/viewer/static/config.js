// The view of the runs' settings, with those in which they differ first.

function settingsTables(compared) {
  const configs = compared.map((run) => new Map(flattened(run.overview.config)));
  const phrase = route.find;
  const hasPhrase = phraseFilter(phrase);
  const matches = (key) => hasPhrase([key, ...configs.map((config) => config.get(key))]);
  const keys = distinct(configs.flatMap((config) => [...config.keys()])).filter(matches);
  const differs = (key) => configs.some((config) => config.get(key) !== configs[0].get(key));
  const row = (key, shown) =>
    el(
      "tr",
      el("th", marked(key, phrase)),
      shown.map((config) => el("td", marked(config.get(key) ?? "–", phrase))),
    );
  const [different, same] = [keys.filter(differs), keys.filter((key) => !differs(key))];
  const names = compared.map((run) => el("th", swatch(run.colour), run.name));
  return [
    different.length &&
      table(
        "table.settings.different",
        [el("th", "Settings that differ"), names],
        different.map((key) => row(key, configs)),
      ),
    same.length &&
      table(
        "table.settings",
        [el("th", compared.length > 1 ? "Settings that they share" : "Setting"), el("th", "Value")],
        same.map((key) => row(key, configs.slice(0, 1))),
      ),
    !keys.length && el("p.empty", phrase ? "No setting matches." : "The run has not written its config yet."),
  ];
}

class ConfigView {
  static title = "Config";
  keys = { Escape: () => amend({ find: null }) };

  constructor() {
    this.toolbar = toolbar(searchControl("find", "Find a setting"));
    this.body = el("div.stack");
    this.node = el("div.page.stack", this.toolbar.node, this.body);
  }

  update() {
    const compared = comparedRuns();
    this.toolbar.sync();
    refill(this.body, [route.find, compared.map((run) => [run.name, run.slot, run.overview.config])], () =>
      settingsTables(compared),
    );
  }
}
