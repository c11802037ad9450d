"""From a graph to loops of steps, for any back end."""
