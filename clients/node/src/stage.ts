import { absolute, type Server } from "./server.js";

export interface Change {
  path: string;
  kind: "added" | "modified" | "deleted";
  before: string | null;
  after: string | null;
  diff: string | null;
  conflict: boolean;
  protected: boolean;
}

export interface Applied {
  applied: string[];
  skipped: string[];
  conflicts: string[];
  /** Applied, and then set aside because the host would act on them unasked. */
  held?: string[];
  /** What could not be brought with the applied files, if anything. */
  notes?: string[];
}

/** The writes of the runs that were given this as `stage`. */
export class Stage {
  readonly path: string;

  constructor(
    private readonly server: () => Server,
    path: string,
  ) {
    this.path = absolute(path);
  }

  /** What applying would change. */
  async diff(): Promise<Change[]> {
    return (await this.#request<{ changes: Change[] }>("diff")).changes;
  }

  /** Writes all changes, or those under `paths`, to the real tree. None if any conflicts. */
  async apply(paths?: readonly string[]): Promise<Applied> {
    // To the server no paths means all of them, which an empty selection must not.
    if (paths?.length === 0) throw new RangeError("no paths were chosen; pass nothing for all");
    return this.#request("apply", paths);
  }

  /** Removes the stage. */
  async discard(): Promise<void> {
    await this.#request("discard");
  }

  #request<T>(action: string, paths?: readonly string[]): Promise<T> {
    return this.server().use((channel) => channel.request(`changes.${action}`, { stage: this.path, paths }));
  }
}
