"""The noisy-recall experiment, which compares the plain and the orthogonalised read on mLSTM and GDN."""
