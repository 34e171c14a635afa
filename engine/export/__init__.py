"""Files for other tools: FCS, AnnData, CSV and median marker values."""
