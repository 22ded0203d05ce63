"""Knowledge-enhanced biomedical encoders from one recipe, on Ray and DeepSpeed."""
