"""What `inspect`, `doctor` and `bench` may see beyond the public interface. It is their only way further in."""
