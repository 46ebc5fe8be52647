mod markers;
mod shapes;
