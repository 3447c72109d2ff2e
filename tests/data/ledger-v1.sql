BEGIN TRANSACTION;
CREATE TABLE attempts (
  id TEXT PRIMARY KEY, job TEXT NOT NULL, family TEXT NOT NULL, folder TEXT NOT NULL,
  ranks BIGINT NOT NULL, nodes BIGINT NOT NULL, extent BIGINT NOT NULL, fingerprint TEXT NOT NULL);
INSERT INTO "attempts" VALUES('0ee44e4ff50bf63b','bad','bad','/shared/jobs/bad',4,4,241,'b9b8617da3d0b0cd');
INSERT INTO "attempts" VALUES('20fcfd721994df1b','good','good','/shared/jobs/good',4,4,241,'b3796e723fa7ecbd');
INSERT INTO "attempts" VALUES('health watch gpu-3','health watch','health watch gpu-3','/shared/jobs/nodes',1,1,0,'');
CREATE TABLE breaker (tripped_at BIGINT NOT NULL, reset_at BIGINT NOT NULL, reason TEXT NOT NULL);
INSERT INTO "breaker" VALUES(0,0,'');
CREATE TABLE cards (
  id TEXT PRIMARY KEY, node TEXT NOT NULL, first_seen BIGINT NOT NULL, last_seen BIGINT NOT NULL,
  exposure BIGINT NOT NULL DEFAULT 0, runs BIGINT NOT NULL DEFAULT 0,
  state TEXT NOT NULL DEFAULT 'healthy', since BIGINT NOT NULL DEFAULT 0,
  reason TEXT NOT NULL DEFAULT '', released_at BIGINT NOT NULL DEFAULT 0,
  repaired_at BIGINT NOT NULL DEFAULT 0, reset_at BIGINT NOT NULL DEFAULT 0,
  exposure_at_release BIGINT NOT NULL DEFAULT 0, model TEXT NOT NULL DEFAULT '',
  software TEXT NOT NULL DEFAULT '');
INSERT INTO "cards" VALUES('gpu-1-card0','gpu-1',1798366121704,1798366124509,2757,2,'healthy',0,'',0,0,0,0,'','');
INSERT INTO "cards" VALUES('gpu-2-card0','gpu-2',1798366121697,1798366124508,2766,2,'healthy',0,'',0,0,0,0,'','');
INSERT INTO "cards" VALUES('gpu-3-card0','gpu-3',1798366121705,1798366124506,2739,2,'derated',1798366124711,'the check ecc found: seen',1798366124653,1798366124653,1798366124653,2739,'NVIDIA H100','');
INSERT INTO "cards" VALUES('gpu-4-card0','gpu-4',1798366121712,1798366124508,2733,2,'healthy',0,'',0,0,0,0,'','');
CREATE TABLE flags (
  finding TEXT NOT NULL, card TEXT NOT NULL, node TEXT NOT NULL, run TEXT NOT NULL,
  attempt TEXT NOT NULL, software TEXT NOT NULL, rank BIGINT NOT NULL, strength BIGINT NOT NULL,
  is_placed BIGINT NOT NULL, events BIGINT NOT NULL, trials BIGINT NOT NULL,
  first_at BIGINT NOT NULL, last_at BIGINT NOT NULL, kind TEXT NOT NULL, mode TEXT NOT NULL,
  grade TEXT NOT NULL, component TEXT NOT NULL,
  check_name TEXT NOT NULL, step BIGINT NOT NULL, site TEXT NOT NULL, detail TEXT NOT NULL,
  excused_events BIGINT NOT NULL DEFAULT 0, excuse TEXT NOT NULL DEFAULT '',
  is_withdrawn BIGINT NOT NULL DEFAULT 0, PRIMARY KEY (finding, card));
INSERT INTO "flags" VALUES('74cdfd8a997a9cd5','gpu-3-card0','gpu-3','b3d3f446ed8aeb08','0ee44e4ff50bf63b','',2,1,1,6,41,1798366123116,1798366123116,'numeric','silent-corruption','proof','gpu','recompute',5,'multiply #4','the result (128x64 by 64x128 fp32) differs from a run with an operand negated or scaled in 1 place, by up to 9.31e-10 (bits 0x1); further runs show that a run of the check was wrong',0,'',0);
INSERT INTO "flags" VALUES('1798366124690056856','gpu-3-card0','gpu-3','','health watch gpu-3','',0,3,1,1,1,1798366124690,1798366124690,'health','ecc-errors','suspicion','gpu','ecc',0,'','seen',0,'',0);
CREATE TABLE incidents (
  id BIGINT PRIMARY KEY, mode TEXT NOT NULL, card TEXT NOT NULL, node TEXT NOT NULL,
  attempt TEXT NOT NULL, software TEXT NOT NULL, summary TEXT NOT NULL,
  outcome TEXT NOT NULL DEFAULT '', began_at BIGINT NOT NULL, opened_at BIGINT NOT NULL,
  removed_at BIGINT NOT NULL DEFAULT 0, closed_at BIGINT NOT NULL DEFAULT 0,
  gave_warning BIGINT NOT NULL);
INSERT INTO "incidents" VALUES(1,'silent-corruption','gpu-3-card0','gpu-3','0ee44e4ff50bf63b','','recompute at multiply #4: the result (128x64 by 64x128 fp32) differs from a run with an operand negated or scaled in 1 place, by up to 9.31e-10 (bits 0x1); further runs show that a run of the check was wrong','repaired',1798366123116,1798366124545,1798366124545,1798366124653,0);
INSERT INTO "incidents" VALUES(2,'ecc-errors','gpu-3-card0','gpu-3','health watch gpu-3','','ecc: seen','',1798366124690,1798366124711,1798366124711,0,0);
CREATE TABLE installations (software TEXT NOT NULL, node TEXT NOT NULL, PRIMARY KEY (software, node));
CREATE TABLE journal (
  id BIGINT PRIMARY KEY, occasion TEXT NOT NULL UNIQUE, at BIGINT NOT NULL, kind TEXT NOT NULL,
  subject TEXT NOT NULL, node TEXT NOT NULL, was TEXT NOT NULL, outcome TEXT NOT NULL,
  reason TEXT NOT NULL, evidence TEXT NOT NULL, actor TEXT NOT NULL, alert_at BIGINT NOT NULL,
  alert_tries BIGINT NOT NULL DEFAULT 0);
INSERT INTO "journal" VALUES(1,'1',1798366124545,'card','gpu-3-card0','gpu-3','healthy','quarantined','it has 6 independent proofs against it','["74cdfd8a997a9cd5"]','policy',0,0);
INSERT INTO "journal" VALUES(2,'2',1798366124545,'node','gpu-3','gpu-3','healthy','quarantined','gpu-3-card0: it has 6 independent proofs against it','["gpu-3-card0"]','policy',1798366124545,0);
INSERT INTO "journal" VALUES(3,'3',1798366124545,'incident','#1','gpu-3','','opened','silent-corruption','[]','policy',0,0);
INSERT INTO "journal" VALUES(4,'4',1798366124605,'action','gpu-3','gpu-3','','done','set it quarantined','[]','hook',0,0);
INSERT INTO "journal" VALUES(5,'5',1798366124624,'card','gpu-3-card0','gpu-3','quarantined','in_repair','ticket 12','[]','root@head',0,0);
INSERT INTO "journal" VALUES(6,'6',1798366124625,'node','gpu-3','gpu-3','quarantined','in_repair','gpu-3-card0: ticket 12','["gpu-3-card0"]','policy',1798366124625,0);
INSERT INTO "journal" VALUES(7,'7',1798366124653,'card','gpu-3-card0','gpu-3','in_repair','on_probation','released by override: the card was reseated','[]','root@head',0,0);
INSERT INTO "journal" VALUES(8,'8',1798366124653,'release','gpu-3','gpu-3','','override','released by override: the card was reseated','[]','root@head',0,0);
INSERT INTO "journal" VALUES(9,'9',1798366124655,'node','gpu-3','gpu-3','in_repair','on_probation','gpu-3-card0: released by override: the card was reseated','["gpu-3-card0"]','policy',1798366124655,0);
INSERT INTO "journal" VALUES(10,'10',1798366124653,'incident','#1','gpu-3','','repaired','','[]','policy',0,0);
INSERT INTO "journal" VALUES(11,'11',1798366124711,'card','gpu-3-card0','gpu-3','on_probation','derated','the check ecc found: seen','["74cdfd8a997a9cd5","1798366124690056856"]','policy',0,0);
INSERT INTO "journal" VALUES(12,'12',1798366124711,'node','gpu-3','gpu-3','on_probation','derated','gpu-3-card0: the check ecc found: seen','["gpu-3-card0"]','policy',1798366124711,0);
INSERT INTO "journal" VALUES(13,'13',1798366124711,'incident','#2','gpu-3','','opened','ecc-errors','[]','policy',0,0);
CREATE TABLE nodes (
  id TEXT PRIMARY KEY, state TEXT NOT NULL DEFAULT 'healthy', since BIGINT NOT NULL DEFAULT 0,
  reason TEXT NOT NULL DEFAULT '', cause TEXT NOT NULL DEFAULT '',
  marked_at BIGINT NOT NULL DEFAULT 0, removed_at BIGINT NOT NULL DEFAULT 0);
INSERT INTO "nodes" VALUES('gpu-1','healthy',0,'','',0,0);
INSERT INTO "nodes" VALUES('gpu-2','healthy',0,'','',0,0);
INSERT INTO "nodes" VALUES('gpu-3','derated',1798366124711,'gpu-3-card0: the check ecc found: seen','gpu-3-card0',1798366124586,1798366124586);
INSERT INTO "nodes" VALUES('gpu-4','healthy',0,'','',0,0);
CREATE TABLE runs (
  id TEXT PRIMARY KEY, attempt TEXT NOT NULL, card TEXT NOT NULL, node TEXT NOT NULL,
  rank BIGINT NOT NULL, started BIGINT NOT NULL, ended BIGINT NOT NULL);
INSERT INTO "runs" VALUES('0ee44e4ff50bf63b','0ee44e4ff50bf63b','gpu-1-card0','gpu-1',0,1798366123014,1798366124509);
INSERT INTO "runs" VALUES('0ce5af27fea2ccce','0ee44e4ff50bf63b','gpu-2-card0','gpu-2',1,1798366123012,1798366124508);
INSERT INTO "runs" VALUES('b3d3f446ed8aeb08','0ee44e4ff50bf63b','gpu-3-card0','gpu-3',2,1798366123028,1798366124506);
INSERT INTO "runs" VALUES('4d7579b3d61337d6','0ee44e4ff50bf63b','gpu-4-card0','gpu-4',3,1798366123026,1798366124508);
INSERT INTO "runs" VALUES('20fcfd721994df1b','20fcfd721994df1b','gpu-1-card0','gpu-1',0,1798366121704,1798366122966);
INSERT INTO "runs" VALUES('4807c60d8d32c775','20fcfd721994df1b','gpu-2-card0','gpu-2',1,1798366121697,1798366122967);
INSERT INTO "runs" VALUES('943b7124e93657c5','20fcfd721994df1b','gpu-3-card0','gpu-3',2,1798366121705,1798366122966);
INSERT INTO "runs" VALUES('9828dec697631d6a','20fcfd721994df1b','gpu-4-card0','gpu-4',3,1798366121712,1798366122963);
CREATE TABLE sdcwatch_ledger (format BIGINT NOT NULL);
INSERT INTO "sdcwatch_ledger" VALUES(1);
CREATE TABLE software (name TEXT PRIMARY KEY, first_seen BIGINT NOT NULL, nodes BIGINT NOT NULL);
CREATE TABLE tasks (
  id TEXT PRIMARY KEY, kind TEXT NOT NULL, card TEXT NOT NULL, node TEXT NOT NULL,
  run TEXT NOT NULL, due_at BIGINT NOT NULL, attempts BIGINT NOT NULL DEFAULT 0,
  stage TEXT NOT NULL DEFAULT '');
INSERT INTO "tasks" VALUES('replay b3d3f446ed8aeb08','replay','gpu-3-card0','gpu-3','b3d3f446ed8aeb08',1798366124545,0,'');
INSERT INTO "tasks" VALUES('diagnostics 1798366124545 gpu-3','diagnostics','gpu-3-card0','gpu-3','',0,0,'');
CREATE INDEX cards_by_node ON cards (node);
CREATE INDEX attempts_by_fingerprint ON attempts (fingerprint);
CREATE INDEX flags_by_card ON flags (card);
CREATE INDEX flags_by_attempt ON flags (attempt);
CREATE INDEX flags_by_time ON flags (last_at);
CREATE INDEX lasting_flags ON flags (last_at) WHERE strength > 0 AND excused_events < events;
CREATE INDEX journal_by_subject ON journal (subject);
CREATE INDEX journal_by_time ON journal (at);
CREATE INDEX unsent_alerts ON journal (id) WHERE alert_at > 0;
CREATE INDEX incidents_by_card ON incidents (card);
CREATE INDEX incidents_by_node ON incidents (node);
COMMIT;
