"""A run on a Ray cluster. Ray starts and watches the nodes; it carries no model between them."""
