/** Wires the sidebar into JupyterLab and Notebook. */

import { ILayoutRestorer, JupyterFrontEnd, JupyterFrontEndPlugin } from "@jupyterlab/application";
import { ICommandPalette } from "@jupyterlab/apputils";
import { ConsolePanel, IConsoleTracker } from "@jupyterlab/console";
import { INotebookTracker, NotebookPanel } from "@jupyterlab/notebook";
import { IStatusBar } from "@jupyterlab/statusbar";
import { goTo } from "./cells";
import { KernelLink } from "./link";
import { PanelModel } from "./model";
import { Sidebar, StatusItem } from "./sidebar";

const OPEN = "ipy-torchenv:open";

type Panel = NotebookPanel | ConsolePanel;

class Follower {
  private readonly _links = new Map<Panel, KernelLink>();
  private _current: Panel | null = null;

  constructor(
    private readonly _sidebar: Sidebar,
    private readonly _status: StatusItem,
  ) {
    this._show(null);
  }

  /** The focus on an editor or a terminal leaves the last notebook in view. */
  offer(widget: unknown): void {
    const isPanel = widget instanceof NotebookPanel || widget instanceof ConsolePanel;
    if (isPanel && widget !== this._current && !widget.isDisposed) {
      this._show(widget);
    }
  }

  private _show(panel: Panel | null): void {
    this._current = panel;
    this._sidebar.subject = panel?.title.label ?? "";
    if (!panel) {
      const nothing = new PanelModel("no-notebook");
      this._sidebar.follow(nothing);
      return this._status.follow(nothing);
    }
    const link = this._links.get(panel) ?? this._link(panel);
    this._status.follow(link.model);
    this._sidebar.follow(link.model, {
      load: () => void link.load(),
      goTo: (place) =>
        void goTo(panel, place).then((found) => link.model.complain(found ? "" : "That cell is no longer here.")),
    });
  }

  private _link(panel: Panel): KernelLink {
    const link = new KernelLink(panel.sessionContext);
    this._links.set(panel, link);
    panel.title.changed.connect(() => (this._sidebar.subject = this._current?.title.label ?? ""));
    panel.disposed.connect(() => {
      link.dispose();
      this._links.delete(panel);
      if (panel === this._current) {
        this._show([...this._links.keys()].at(-1) ?? null);
      }
    });
    return link;
  }
}

function activate(
  app: JupyterFrontEnd,
  notebooks: INotebookTracker | null,
  consoles: IConsoleTracker | null,
  statusBar: IStatusBar | null,
  restorer: ILayoutRestorer | null,
  palette: ICommandPalette | null,
): void {
  const sidebar = new Sidebar();
  const open = () => app.shell.activateById(sidebar.id);
  const status = new StatusItem(open);
  const follower = new Follower(sidebar, status);

  app.shell.add(sidebar, "right", { rank: 200 });
  restorer?.add(sidebar, sidebar.id);
  statusBar?.registerStatusItem("ipy-torchenv:status", { item: status, align: "left", rank: 3 });
  app.commands.addCommand(OPEN, { label: "Show PyTorch Panel", execute: open });
  palette?.addItem({ command: OPEN, category: "PyTorch" });

  notebooks?.currentChanged.connect((_, panel) => follower.offer(panel));
  consoles?.currentChanged.connect((_, panel) => follower.offer(panel));
  app.shell.currentChanged?.connect(() => follower.offer(app.shell.currentWidget));
  void app.restored.then(() => follower.offer(app.shell.currentWidget));
}

const plugin: JupyterFrontEndPlugin<void> = {
  id: "ipy-torchenv:sidebar",
  description: "Shows PyTorch's device, grad mode, models and memory for the active kernel.",
  autoStart: true,
  optional: [INotebookTracker, IConsoleTracker, IStatusBar, ILayoutRestorer, ICommandPalette],
  activate,
};

export default plugin;
